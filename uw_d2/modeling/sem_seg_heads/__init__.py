"""The semantic segmentation head: DCHAC, CASPP and CIAD."""

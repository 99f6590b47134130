import pytest

from uw_d2.errors import UserError
from uw_d2.survey.taxa import read_taxa

HEADER = "class,scientific_name,worms_id\n"


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "sea star,Asteroidea,123080\nwater,,\n",
        "\ufeffLabel;Species;WoRMS ID\r\n Sea  Star ;Asteroidea;123080.0\r\nWater;NA;NA\r\n;;\r\n",
    ],
)
def test_classes_map_to_names_and_lsids(tmp_path, content):
    (path := tmp_path / "taxa.csv").write_text(content)
    taxa = read_taxa(path)
    assert taxa["sea star"]["scientificName"] == "Asteroidea"
    assert taxa["sea star"]["scientificNameID"] == "urn:lsid:marinespecies.org:taxname:123080"
    assert taxa["water"] == {}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,Asteroidea,1.2308E+05", "line 2: expected the WoRMS AphiaID"),
        ("a,,123080", "line 2: expected a class and a scientific name"),
        ("a,Asteroidea,1\nA,Echinoidea,2", "line 3: A has an earlier row that differs"),
        ("water,,", "no row with a scientific name"),
    ],
)
def test_invalid_row_is_named(tmp_path, rows, message):
    (path := tmp_path / "taxa.csv").write_text(HEADER + rows)
    with pytest.raises(UserError, match=message):
        read_taxa(path)

from uw_d2.cli.app import main

main()

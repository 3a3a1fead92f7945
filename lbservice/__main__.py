from lbservice.cli.main import main

main()

from reshard.cli.app import main

main()

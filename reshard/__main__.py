from reshard.cli.main import main

main()

from cowfs_cli.entry import main

main()

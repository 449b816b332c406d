from clinfer_server.cli import main

main()

from boxd.cli import main

main()

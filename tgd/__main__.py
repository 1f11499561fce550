from tgd.cli import main

main()

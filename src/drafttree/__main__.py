from drafttree.cli import main

main()

from dispersive_heads.cli import main

main()

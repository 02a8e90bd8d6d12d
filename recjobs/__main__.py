from recjobs.cli import main

main()

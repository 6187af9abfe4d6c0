from h3q.cli import main

main()

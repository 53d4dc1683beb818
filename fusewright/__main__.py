from fusewright._cli import main

main()

from pyqpipe.cli import main

main()

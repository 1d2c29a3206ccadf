"""python -m dalsegno"""

from dalsegno.commands.cli import main

main()

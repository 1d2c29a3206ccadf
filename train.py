"""composer train.py yamls/1b.yaml [key=value ...]"""

from dalsegno.launch.rank import main

if __name__ == "__main__":
    main()

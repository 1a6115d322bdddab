from meshtrace.cli import main

if __name__ == "__main__":  # The processes that read dumps import this again.
    main()

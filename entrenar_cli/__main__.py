from entrenar_cli.main import main

main()

from ctxlens_tui.app.cli.main import main

main()

def run_command(main): main()

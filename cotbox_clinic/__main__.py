from cotbox_clinic.cli import main

main()

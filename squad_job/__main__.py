from squad_job.cli import main

main()

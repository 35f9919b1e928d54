from metafun_jax.cli.main import main

main()

"""The bundled experiments, installed as `stiefel.configs`."""

"""Finding, describing and fetching models, scripts and their inputs."""

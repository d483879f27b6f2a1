"""Choose a model's codes and scales by what it does on sample inputs."""

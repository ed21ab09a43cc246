"""What a model is: a program, its components, and its inputs."""

"""What the scheduler and the workers share: the channel, signals and the environment."""

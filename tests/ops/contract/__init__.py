"""What every op must do. Each test here takes its cases from the registry."""

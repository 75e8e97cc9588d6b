"""What only the tasks that point at spans need of their data."""

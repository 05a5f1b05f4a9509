"""What a broker does under more load than it is meant for."""

"""Put each device's passes and messages in order."""

"""From a module to chunks of ATen ops, by way of Dynamo."""

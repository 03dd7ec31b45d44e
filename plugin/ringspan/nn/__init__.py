"""What serves any torch module: interception, tiles, random streams and the averaging of gradients."""

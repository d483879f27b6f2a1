"""All that knows the insides of other libraries. Importing it changes nothing in them."""

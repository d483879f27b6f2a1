"""All that knows the insides of other libraries. Importing it changes nothing in them."""

from narrowcast.integrations.attaching import attach_quantizer
from narrowcast.transforms import finishing

finishing.STEPS.append(attach_quantizer)

"""All that knows the insides of other libraries. Importing it changes nothing in them."""

from narrowcast.integrations.attaching import attach_quantizer
from narrowcast.integrations.placement import follow_class
from narrowcast.weights import finishing

finishing.STEPS.extend([attach_quantizer, follow_class])

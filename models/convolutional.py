"""A small convolutional classifier for images `(rows, channels, height, width)` of any size.

posterior = bn.fit(convolutional(classes=10), images, labels, method="laplace")
"""

import pyro
import pyro.distributions as dist
import torch.nn.functional as F

FILTERS, SIDE = 8, 3


def weights(name, scale, *shape):
    """Declare a block of unknowns, each with a Normal prior."""
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def convolutional(classes):
    """Return the model for labels from 0 to `classes` - 1."""

    def block(name, images):
        channels = images.shape[1]
        scale = (2 / (channels * SIDE**2)) ** 0.5
        filters = weights(f"{name}.filters", scale, FILTERS, channels, SIDE, SIDE)
        return F.silu(F.conv2d(images, filters, weights(f"{name}.bias", 1.0, FILTERS), padding=1))

    def model(x, y=None):
        features = block("second", F.avg_pool2d(block("first", x), 2)).amax((2, 3))
        # A confident logit is several units large, so the last layer's prior is wide.
        head = weights("head.weight", 4 * FILTERS**-0.5, classes, FILTERS)
        logits = F.linear(features, head, weights("head.bias", 1.0, classes))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    return model

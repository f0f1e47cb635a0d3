"""What one process computes: the result that every strategy must give."""

import torch

from piper.capture.batch import Batch, weighed
from piper.capture.subject import Subject
from piper.ops import deferred_bias_updates


def accumulate_gradients(
    subject: Subject, module: torch.nn.Module, batch: Batch, pieces: int = 1
) -> float:
    """Run `module` eagerly on `batch`, add to its gradients and return the loss.

    A loss that is per microbatch by nature, like a router's balance, needs the same `pieces`.
    """
    form, total = subject.form, 0.0
    with deferred_bias_updates(), torch.enable_grad():
        for inputs, weight in weighed(
            form, form.split(form.checked(batch), pieces), subject.loss_weight
        ):
            given = form.as_given(inputs)
            output = module(**given) if isinstance(given, dict) else module(*given)
            loss = output["loss"] if isinstance(output, dict) else getattr(output, "loss", output)
            if weight:
                (loss * weight).backward()
                total += loss.item() * weight
    return total

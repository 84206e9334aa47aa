"""The report's terms. The page defines each in the first section that uses it, and links back from later ones."""

DEFINITIONS = {
    "prompt": "One list of numbers that the model reads. Each number in it is a sample, and n counts those read so "
    "far.",
    "density": "The probability of each possible next number. The truth is the density that the samples came from.",
    "bin": "One possible number. With two digits there are 100 bins, 00 to 99.",
    "KDE": "A kernel density estimate, the textbook way to guess a density: put a small bump on every sample, and add "
    "the bumps up. Silverman's KDE chooses the size of the bump by a standard rule.",
    "loss": "How badly the model predicts: the cross-entropy of its density to the truth, or to the next sample where "
    "the truth is unknown. It is measured in nats (natural-log units), and lower is better.",
    "kernel": "The bump of a KDE. The fitted kernel is the bump with which a KDE comes closest to the model's density.",
    "width": "How far a kernel reaches: the mean distance of its weight from the sample. The fitted width is that of "
    "the fitted kernel, and anything that flattens the prediction raises it. Other widths on this page are of other "
    "kernels or other prompts, and do not compare with it.",
    "bandwidth": "The kernel's standard deviation, which can far exceed the range of the numbers when the prediction "
    "is nearly flat. The kernel's shape is 2 for a Gaussian bump, and less for a more pointed one.",
    "pseudo-count": "A few imagined samples, spread evenly over all the bins. Real samples outweigh them as n grows, "
    "so the prediction sharpens even if the kernel never changes.",
    "null": "A stand-in that cannot have the effect in question. The model must beat it before the effect is claimed.",
    "Hellinger distance": "How different two densities are, from 0 (the same) to 1 (no overlap).",
    "held-out": "Not used in the fit or the choice that is being judged.",
    "temperature": "A setting that makes a whole prediction flatter or sharper, without any change of kernel.",
    "InPCA": "A way to draw densities as points on a map, so that similar densities lie close together.",
    "head": "One attention head: a part of the model that looks back at earlier tokens and passes on what it finds. "
    "A name such as 10.2 is no measurement: it means layer 10, head 2, both counted from 0.",
    "ablate": "To switch a part off. Mean-ablating replaces its output by its average over prompts of uniformly random "
    "numbers, so that it carries nothing about this prompt.",
    "resample": "A second way to ablate: the output is replaced by its value on one other prompt of random numbers. "
    "It checks that a finding does not rest on the way of ablating.",
    "gain": "Attention's help: how much lower the loss is than with every head mean-ablated. Some heads hurt the task, "
    "so a set without them can keep over 100% of the gain, and a model that is left with them can lose over 100%.",
    "circuit": "A small set of heads, chosen so that they keep the gain when all other heads are ablated, and so that "
    "it is lost when they are ablated. The model's other parts, such as its MLPs, stay on.",
    "attribution": "A gradient's estimate of how much of the gain, in nats, is owed to a head. The search starts from "
    "it, but the circuit is chosen and judged by real ablation.",
    "dispersive": "A head that favours a number or digit that it has seen, and clearly also those on either side, each "
    "at least a tenth as much. An induction head favours exact matches only. A head's kind is settled if the intervals "
    "allow no other, and borderline otherwise.",
    "token": "A piece of text that the model reads as one unit.",
    "core formula": "The formula cut down to a kernel and a pseudo-count. Its kernel's width leaves out the flat part, "
    "which the fitted width includes.",
    "logit": "The model's raw score for a token, before scores are turned into probabilities.",
    "false-discovery rate": "A guard for testing many heads at once: at 5%, about one in twenty of those that pass "
    "may be there by chance.",
    "program": "A few lookup tables that stand in for a head. They read the prompt's tokens, and nothing in the model.",
    "KL divergence": "How far a changed model's density is from the original's, in nats; 0 means the same.",
    "sink": "The token that opens the prompt, usually a special one. A head rests its spare attention there.",
    "patching": "Giving a part of the model the output that it had on another prompt, to see what that carries over.",
    "MLP": "The part of each layer that works on one token at a time, without attention.",
    "neighbours": "The numbers or digits on either side of one that was seen. Favouring them makes a head dispersive.",
    "dose": "How much of a head's output is left: 1 leaves it as it is, 0 mean-ablates it, and 1.5 amplifies it.",
    "placebo": "A made-up width that is computed from the samples alone. A head that follows the real width no better "
    "than it follows placebos may only be mirroring its input.",
}


def terms(*names: str) -> dict[str, str]:
    return {name: DEFINITIONS[name] for name in names}

"""The tables that `reproduce` writes: which runs make each row, and what the paper reports for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from fl_lightning.privacy.accounting import Gaussian, epsilon_of

Summary = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    """Names the row's runs. Rows of one name share them."""
    label: str
    config: str
    overrides: Sequence[str] = ()
    published: str = ""
    seeds: int = 3


@dataclass(frozen=True)
class Column:
    title: str
    read: Callable[[Summary], Any]
    percent: bool = False
    absent: str = ""


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    rows: Sequence[Row]
    columns: Sequence[Column]
    published: str = ""
    curve: str = "global/accuracy"


def _share(title: str, metric: str) -> Column:
    return Column(f"{title}, %", methodcaller("get", metric), percent=True)


def _number(title: str, metric: str) -> Column:
    return Column(title, methodcaller("get", metric))


RDP = "callbacks.dp_sgd.accountant=rdp"
"""The rows that calibrate DP-SGD's noise use the Renyi accountant, which adds a little more."""
ACCURACY = _share("Accuracy", "global/accuracy")
EPSILON = Column(
    "True epsilon", lambda summary: next((stated["epsilon"] for stated in summary["privacy"]), None), absent="none"
)


def _quantization() -> Iterator[Table]:
    # Tables 1 and 2 of the paper: global, victim, eavesdropper.
    settings = {
        "fig1f_flop": ("FLOP, 8 bits", "60.47, 57.82, 10.00"),
        "fig1f_flop_unquantized": ("FLOP", "63.14, 60.94, 60.90"),
        "fig1a_flip": ("FLIP, 8 bits", "62.52, 60.37, 10.00"),
        "fig1a_flip_unquantized": ("FLIP", "63.32, 60.77, 14.58"),
        "fig1a_flip_static": ("FLIP, 8 bits, static", ""),
        "fig1b_flip_fast_zoom": ("FLIP, 8 bits, 20% zoom", "60.69, 58.26, 10.00"),
        "fig1c_flip_16_bits": ("FLIP, 16 bits", "63.14, 60.61, 10.00"),
        "fig1d_flip_8_clients": ("FLIP, 8 clients, 8 bits", "62.75, 59.94, 10.00"),
        "fig1d_flip_8_clients_unquantized": ("FLIP, 8 clients", "62.98, 60.85, 20.63"),
        "fig1e_flip_sgd": ("FLIP, SGD, 8 bits", ""),
        "fig1e_flip_sgd_unquantized": ("FLIP, SGD", ""),
        "fig2_flip": ("CIFAR-100, FLIP, 8 bits", "39.21, 36.00, 1.00"),
        "fig2_flip_unquantized": ("CIFAR-100, FLIP", "39.53, 35.57, 1.00"),
        "fig2_flop": ("CIFAR-100, FLOP, 8 bits", "35.63, 16.72, 1.00"),
        "fig2_flop_unquantized": ("CIFAR-100, FLOP", "39.53, 35.57, 35.57"),
    }
    rows = [Row(name, label, f"papers/quantization/{name}", (), paper, 5) for name, (label, paper) in settings.items()]
    keyed = ["callbacks.quantization.keyed=true"]
    rows.insert(1, Row("fig1f_flop_keyed", "FLOP, 8 bits, keyed", "papers/quantization/fig1f_flop", keyed, seeds=5))
    columns = [_share("Global", "global/accuracy"), _share("Victim", "eavesdropper/victim_accuracy")]
    columns += [
        _share(name, f"eavesdropper/{name}/accuracy") for name in ("raw", "stale", "calibrated", "informed", "hold")
    ]
    yield Table(
        "eavesdropper",
        "Quantization against an eavesdropper",
        rows,
        columns,
        "Paper: global, victim, raw",
        "eavesdropper/accuracy",
    )
    zooming = ("fig1a_flip", "fig1b_flip_fast_zoom", "fig1c_flip_16_bits", "fig1f_flop")
    rows = [row for row in rows if row.name in zooming]
    beta = "quantization/beta"
    yield Table("range", "Figure 3: the quantizer's range", rows, [_number("Last range", beta)], curve=beta)


def _rdp_fl() -> Iterator[Table]:
    medical, cifar = "papers/rdp_fl/medical_mnist", "papers/rdp_fl/cifar10"
    constant = Row("medical_constant_5", "Medical MNIST, client-level", medical, published="90 to 96")
    strict = ["callbacks.adaptive_rdp={target_epsilon: 1, clip: 1}", "client.epochs=10", "client.lr=3"]
    recipes = [
        constant,
        Row("cifar10", "CIFAR-10, client-level, pretrained backbone", cifar, published="75 to 89, from scratch"),
        Row("cifar10_epsilon_1", "CIFAR-10, client-level, pretrained backbone", cifar, strict),
        Row("cifar10_scratch", "CIFAR-10, client-level, from scratch", f"{cifar}_scratch", published="75 to 89"),
        Row("mnist_dp_sgd", "MNIST, record-level, DP-SGD", "mnist_dp_sgd", [RDP]),
    ]
    yield Table("recipes", "Accuracy at a true epsilon", recipes, [EPSILON, ACCURACY], "Paper, %")

    def variant(name: str, label: str, *overrides: str) -> Row:
        return Row(f"medical_{name}", label, medical, ["callbacks.adaptive_rdp=null", *overrides])

    rows = []
    for epsilon in (1, 5):
        fixed = Row(
            f"medical_constant_{epsilon}",
            "Constant noise",
            medical,
            [f"callbacks.adaptive_rdp.target_epsilon={epsilon}"],
        )
        rows += [
            fixed,
            variant(
                f"adaptive_{epsilon}",
                "Adaptive noise, certified",
                f"callbacks.adaptive_rdp={{target_epsilon: {epsilon}, clip: 0.5}}",
            ),
        ]
    for name, label, schedule in (
        ("fixed", "gamma 0, decay 1", "gamma: 0, decay: 1"),
        ("adaptive", "gamma 1, decay 0.9", "gamma: 1, decay: 0.9"),
    ):
        rows.append(
            variant(
                f"paper_{name}", f"Paper mode, {label}", f"callbacks.adaptive_rdp={{mode: paper, clip: 1, {schedule}}}"
            )
        )
    rows += [
        variant(f"srr_{e}", f"SRR-FL, {e} a weight", f"callbacks.staircase.epsilon_per_weight={e}") for e in (1, 5)
    ]
    score = _number("Paper's score", "adaptive_rdp/paper_score")
    yield Table("mechanisms", "Mechanisms on Medical MNIST, with the small CNN", rows, [EPSILON, score, ACCURACY])

    published = {"medical_mnist_paper": "90", "medical_mnist_srr": "88", "cifar10_paper": "89", "cifar10_srr": "87"}
    rows = [Row(f"vgg_{name}", name, f"papers/rdp_fl/{name}", published=value) for name, value in published.items()]
    yield Table("as_published", "As published, with the VGG", rows, [EPSILON, score, ACCURACY], "Paper, %")


def _batch_clipping(clip: float, sigma: float) -> str:
    return f"callbacks.dp_sgd={{clipping: batch, clip: {clip}, noise_multiplier: {sigma:.1e}}}"


def _imprint() -> Iterator[Table]:
    def attack(data: str, name: str, label: str, *overrides: str, published: str = "") -> Row:
        return Row(
            f"{data}_{name}", label, f"papers/imprint/{data}", ["federation.rounds=1", *overrides], published, 10
        )

    one_step = [RDP, "client.steps=1"]
    conditions = {
        "plain": ["no defence"],
        "secure": ["secure aggregation", "callbacks.secure_aggregation={}"],
        "shuffle": ["shuffling across clients", "callbacks.shuffle={}"],
        "8_bits": ["8 bits, beta 0.1", "callbacks.quantization.beta=0.1"],
        "clip_10_sigma_1e-06": ['the thesis\'s "epsilon 8.31e6"', _batch_clipping(10, 1e-6)],
        "epsilon_1000": ["DP-SGD, epsilon 1e3, one step", "callbacks.dp_sgd.target_epsilon=1000", *one_step],
        "epsilon_8": ["DP-SGD, epsilon 8, one step", "callbacks.dp_sgd.target_epsilon=8", *one_step],
        "trained": [
            "after 15 rounds",
            "federation.rounds=16",
            "federation.eval_every=16",
            "callbacks.imprint.rounds=[16]",
        ],
        "adam": ["Adam", "client.optimizer=adam", "client.lr=0.001"],
    }
    rows = [
        attack(data, name, f"{data}, {label}", *rest)
        for data in ("mnist", "cifar10")
        for name, (label, *rest) in conditions.items()
    ]
    rows.append(
        attack(
            "mnist", "momentum", "mnist, momentum and weight decay", "client.momentum=0.9", "client.weight_decay=0.0005"
        )
    )
    rows.append(attack("mnist", "1024_bins", "mnist, 1,024 bins", "callbacks.imprint.bins=1024"))
    for data in ("pneumonia", "retina", "breast", "path", "derma", "blood"):
        rows.append(attack(f"{data}mnist", "plain", f"{data}mnist, no defence"))
    recovered = [_share("Recovered by paper", "imprint/paper/recovered"), _share("by strongest", "imprint/recovered")]
    picked = [_share("Re-identified", "imprint/reidentified"), _share("its floor", "imprint/reidentified_floor")]
    yield Table("recovery", "What the imprint attack recovers", rows, [*recovered, *picked])

    # The thesis's Table 11.2, by clip and noise multiplier.
    published = {
        (1e4, 1e-9): "1.26e-5",
        (1e4, 1e-6): "0.597",
        (10, 1e-6): "5.44e-5",
        (1e4, 1e-3): "0.665",
        (10, 1e-3): "0.642",
    }
    rows = [
        attack(
            "cifar10",
            f"clip_{clip:g}_sigma_{sigma:g}" + ("_paper" if attacker == "paper" else ""),
            f'"{8.31 / sigma:.2e}", clip {clip:g}, {attacker}',
            _batch_clipping(clip, sigma),
            f"callbacks.imprint.attacker={attacker}",
            published=value if attacker == "paper" else "",
        )
        for (clip, sigma), value in published.items()
        for attacker in ("paper", "strongest")
    ]
    # The attack needs one round. The thesis's figure is for 15 rounds of 10 steps, so ours is too.
    full = Column("True epsilon", lambda s: epsilon_of([Gaussian(s["dp_sgd/noise_multiplier"] / 2, steps=150)], 1e-5))
    lpips = [_number("LPIPS", "imprint/lpips"), _number("its floor", "imprint/lpips_floor")]
    shares = [_share("LPIPS below 0.01", "imprint/lpips_tier/exact"), picked[0]]
    yield Table("lpips", "The thesis's LPIPS table for CIFAR-10", rows, [full, *lpips, *shares], "Thesis's LPIPS")

    stages = ("stage1_full_data", "stage2_small_data", "stage3_dp", "stage4_attack", "stage5_dp_attack")
    rows = [Row(name, name.replace("_", " "), f"papers/imprint/{name}") for name in stages]
    columns = [
        ACCURACY,
        _share("Recovered", "imprint/recovered"),
        _number("Thesis's epsilon", "dp_sgd/paper_score"),
        EPSILON,
    ]
    yield Table("stages", "The thesis's five stages on MNIST", rows, columns)

    single = [
        "callbacks.imprint=null",
        "callbacks.gradient_inversion.restarts=1",
        "data.samples_per_client=1",
        "client.steps=1",
    ]
    rows = [
        attack(
            "cifar10",
            f"inversion_{name}_{method}",
            f"{name}, {method}",
            *single,
            f"model.name={name}",
            f"callbacks.gradient_inversion.method={method}",
        )
        for name, method in (("lenet5", "cosine"), ("cnn", "cosine"), ("lenet5", "dlg"))
    ]
    columns = [_number("PSNR, dB", "gradient_inversion/psnr"), _number("its floor", "gradient_inversion/psnr_floor")]
    columns.append(_share("Re-identified", "gradient_inversion/reidentified"))
    yield Table(
        "inversion", "Gradient inversion of one CIFAR-10 image, from one step of an untrained model", rows, columns
    )


PAPERS = {"quantization": list(_quantization()), "rdp_fl": list(_rdp_fl()), "imprint": list(_imprint())}

"""The tables of Ben Ouhiba, Kodia and Ben Azzouna."""

from collections.abc import Iterator

from fl_lightning.app.studies.papers.tables import ACCURACY, EPSILON, RDP, Heading, ResultTable, Setting, number


def tables() -> Iterator[ResultTable]:
    medical, cifar = "papers/rdp_fl/medical_mnist", "papers/rdp_fl/cifar10"
    constant = Setting("medical_constant_5", "Medical MNIST, client-level", medical, published="90 to 96")
    at_3 = ["callbacks.adaptive_rdp.target_epsilon=3"]
    strict = ["callbacks.adaptive_rdp={target_epsilon: 1, clip: 1}", "client.epochs=10", "client.lr=3"]
    recipes = [
        constant,
        Setting("medical_constant_3", "Medical MNIST, client-level", medical, at_3, "94"),
        Setting("cifar10", "CIFAR-10, client-level, pretrained backbone", cifar, published="75 to 89, from scratch"),
        Setting("cifar10_epsilon_3", "CIFAR-10, client-level, pretrained backbone", cifar, at_3, "65, from scratch"),
        Setting("cifar10_epsilon_1", "CIFAR-10, client-level, pretrained backbone", cifar, strict),
        Setting("cifar10_scratch", "CIFAR-10, client-level, from scratch", f"{cifar}_scratch", published="75 to 89"),
        Setting("mnist_dp_sgd", "MNIST, record-level, DP-SGD", "mnist_dp_sgd", [RDP]),
    ]
    yield ResultTable("recipes", "Accuracy at a true epsilon", recipes, [EPSILON, ACCURACY], "Paper, %")

    def variant(name: str, label: str, *overrides: str) -> Setting:
        return Setting(f"medical_{name}", label, medical, ["callbacks.adaptive_rdp=null", *overrides])

    rows = []
    for epsilon in (1, 5):
        fixed = Setting(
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
    score = number("Paper's score", "adaptive_rdp/paper_score")
    yield ResultTable("mechanisms", "Mechanisms on Medical MNIST, with the small CNN", rows, [EPSILON, score, ACCURACY])

    yield _as_published(score)
    yield _controls()


def _as_published(score: Heading) -> ResultTable:
    """The paper's Figures 3 and 4."""
    settings = {
        "medical_mnist_paper": ("Medical MNIST, RDP-FL", "90"),
        "medical_mnist_srr": ("Medical MNIST, SRR-FL", "88"),
        "cifar10_paper": ("CIFAR-10, RDP-FL", "89"),
        "cifar10_srr": ("CIFAR-10, SRR-FL", "87"),
    }
    rows = [
        Setting(f"vgg_{name}", label, f"papers/rdp_fl/{name}", published=paper)
        for name, (label, paper) in settings.items()
    ]
    figure3 = {
        title: {"RDP-FL": (f"vgg_{data}_paper", "global/accuracy"), "SRR-FL": (f"vgg_{data}_srr", "global/accuracy")}
        for title, data in (("(a) Medical MNIST", "medical_mnist"), ("(b) CIFAR-10", "cifar10"))
    }
    columns = [EPSILON, score, ACCURACY]
    return ResultTable(
        "as_published", "As published, with the VGG", rows, columns, "Paper, %", figures={"figure3": figure3}
    )


def _controls() -> ResultTable:
    """What the defence costs on CIFAR-10, and what the short local training does."""
    undefended = ["callbacks.shuffle=null", "callbacks.adaptive_rdp=null"]
    longer = ["federation.clients_per_round=10", "client.epochs=5"]
    pooled = ["federation.clients=1", "federation.rounds=8", "federation.eval_every=1"]
    settings = {
        "control": ("No defence, 1 epoch", undefended),
        "control_5_epochs": ("No defence, 5 epochs, 10 clients a round", [*undefended, *longer]),
        "pooled": ("No defence, all the images in one place, 8 epochs", [*undefended, *pooled]),
    }
    rows = [
        Setting(f"vgg_cifar10_{name}", label, "papers/rdp_fl/cifar10_paper", ["federation.eval_every=5", *overrides])
        for name, (label, overrides) in settings.items()
    ]
    return ResultTable("controls", "CIFAR-10 with the VGG: without a defence, and trained longer", rows, [ACCURACY])

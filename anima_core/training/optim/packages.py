"""The packages whose optimizers a run can name. Workflows get shared, so no other module is ever imported."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Package:
    module: str
    """Its classes are looked up here, whichever inner module a name goes through."""
    requirement: str
    """Its name for pip."""
    classes: str
    """How its classes are spelled. One that a later version adds can be named too."""
    prefixes: tuple[str, ...] = ()
    """What a name may start with, besides `module`."""

    def spelling(self, name: str) -> str | None:
        return next((known for known in self.classes.split() if known.lower() == name.lower()), None)


_PYTORCH_OPTIMIZER = """
A2Grad AccSGD AdaBelief AdaBound AdaDelta AdaFactor AdaGC AdaGO AdaHessian Adai Adalite AdaLOMO Adam AdaMax AdamC AdamG
AdamMini AdaMod AdamP AdamS AdaMuon AdamW AdamWSN Adan AdaNorm AdaPNM AdaShift AdaSmooth AdaTAM AdEMAMix ADOPT AggMo
Aida Alice AliG Amos Ano APOLLO ApolloDQN ASGD AvaGrad BCOS BSAM CAME Conda DAdaptAdaGrad DAdaptAdam DAdaptAdan
DAdaptLion DAdaptSGD DASH DeMo DiffGrad DistributedMuon DualAdam EmoFact EmoLynx EmoNavi EXAdam FAdam Fira FlashAdamW
FOCUS FriendlySAM Fromage FTRL GaLore Grams Gravity GrokFastAdamW GSAM Kate KLShampoo KLSOAP Kron Lamb LaProp LARS LBFGS
Lion LOMO Lookahead LookSAM LoRARite MADGRAD Magma MARS MSVAG Muon MuonClip NAdam Nero NorMuon NovoGrad OrthoGrad PAdam
PCGrad PID PNM Prodigy QHAdam QHM RACS RAdam Ranger Ranger21 RMSprop ROSE SafeFP16Optimizer SAM SaRA ScalableShampoo
ScheduleFreeAdamW ScheduleFreeRAdam ScheduleFreeSGD ScheduleFreeWrapper SCION SCIONLight SGD SGDP SGDSaI SGDW Shampoo
SignSGD SimplifiedAdEMAMix SM3 SOAP SophiaH SPAM SpectralSphere SPlus SRMM StableAdamW StableSPAM SWATS TAM Tiger TRAC
VSGD WSAM Yogi"""
_IN_THREE_SIZES = "Adagrad Adam AdamW AdEMAMix LAMB LARS Lion PagedAdam PagedAdamW PagedAdEMAMix PagedLion RMSprop SGD"
_BITSANDBYTES = " ".join(f"{name} {name}8bit {name}32bit" for name in _IN_THREE_SIZES.split())

PACKAGES = (
    Package(
        "torch.optim",
        "torch",
        "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop Rprop SGD SparseAdam",
    ),
    Package("dadaptation", "dadaptation", "DAdaptAdaGrad DAdaptAdam DAdaptAdan DAdaptLion DAdaptSGD"),
    Package("dadaptation.experimental", "dadaptation", "DAdaptAdamPreprint DAdaptAdanIP"),
    Package(
        "schedulefree",
        "schedulefree",
        """AdamWScheduleFree AdamWScheduleFreeClosure AdamWScheduleFreePaper AdamWScheduleFreeReference
        RAdamScheduleFree RAdamScheduleFreeClosure SGDScheduleFree SGDScheduleFreeClosure SGDScheduleFreeReference
        ScheduleFreeWrapper ScheduleFreeWrapperReference""",
    ),
    Package("prodigyopt", "prodigyopt", "Prodigy"),
    Package("prodigyplus", "prodigy-plus-schedule-free", "ProdigyPlusScheduleFree"),
    Package("came_pytorch", "came-pytorch", "CAME"),
    Package("lion_pytorch", "lion-pytorch", "Lion"),
    Package("lion_pytorch.cautious_lion", "lion-pytorch", "Lion"),
    Package("lion_pytorch.foreach", "lion-pytorch", "Lion"),
    Package(
        "adv_optm",
        "adv-optm",
        "AdaMuon_adv AdamW_adv Adopt_adv Lion_adv Muon_adv Prodigy_adv SignSGD_adv SinkSGD_adv",
    ),
    Package("pytorch_optimizer", "pytorch-optimizer", _PYTORCH_OPTIMIZER),
    Package("bitsandbytes.optim", "bitsandbytes", _BITSANDBYTES, ("bitsandbytes", "bnb")),
    Package("optimi", "torch-optimi", "Adam AdamW Adan Lion RAdam Ranger SGD StableAdamW"),
)
"""A class name without a package means the first of these that has it."""


def package_of(path: str) -> Package | None:
    """Find the package of a class's dotted path, in any letter case."""
    prefixes = {prefix: package for package in PACKAGES for prefix in (package.module, *package.prefixes)}
    matches = [prefix for prefix in prefixes if path.lower().startswith(prefix + ".")]
    return prefixes[max(matches, key=len)] if matches else None


_REFUSED = {
    "evaluates the loss itself through a closure, and a step here computes it once": """LBFGS AliG
        AdamWScheduleFreeClosure RAdamScheduleFreeClosure SGDScheduleFreeClosure""",
    "needs two forward and backward passes for each step": "BSAM FriendlySAM GSAM LookSAM SAM WSAM",
    "needs second derivatives": "AdaHessian SophiaH",
    "wraps another optimizer": """CPUOffloadOptimizer Lookahead Magma OrthoGrad PCGrad SafeFP16Optimizer
        ScheduleFreeWrapper ScheduleFreeWrapperReference TRAC""",
    "takes over the whole model, not its parameters": "AdaLOMO AdamMini LOMO",
    "exchanges gradients between processes by itself": "DeMo DistributedMuon",
    "is for sparse gradients": "SparseAdam",
    "keeps its momentum in the gradients, which are cleared here. pytorch_optimizer.SCION does not": "SCIONLight",
}
_REFUSED_PATHS = {
    "torchao.": "keeps its state in tensors that cannot be saved here. AdamW8bit is the same algorithm",
    "library.came.": "is Anima-Standalone-Trainer's own, by default with schedule-free averaging and random masks. "
    "pytorch_optimizer.CAME is plain CAME",
}


def refusal(name: str) -> str:
    """Why a class is known not to work here, without its package. `trial` finds those that are not listed."""
    reasons = [reason for prefix, reason in _REFUSED_PATHS.items() if name.lower().startswith(prefix)]
    last = name.rpartition(".")[2].lower()
    reasons += [reason for reason, classes in _REFUSED.items() if last in classes.lower().split()]
    return next(iter(reasons), "")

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
    Package(
        "torchao.optim",
        "torchao",
        "Adam4bit Adam8bit AdamFp8 AdamW4bit AdamW8bit AdamWFp8 CPUOffloadOptimizer",
        ("torchao.prototype.low_bit_optim",),
    ),
)
"""A class name without a package means the first of these that has it."""


def package_of(path: str) -> Package | None:
    """Find the package of a class's dotted path, in any letter case."""
    prefixes = {prefix: package for package in PACKAGES for prefix in (package.module, *package.prefixes)}
    matches = [prefix for prefix in prefixes if path.lower().startswith(prefix + ".")]
    return prefixes[max(matches, key=len)] if matches else None

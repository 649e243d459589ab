"""The patterns of a platform team's questions, in English and Portuguese. See patterns.py."""

import re
from functools import partial

_any_case = partial(re.compile, flags=re.IGNORECASE)

FLEET = _any_case(
    r"\b(?:which|what|rank|worst|top|quais|qual|que)\b[^.?!]{0,30}"
    r"\b(?:jobs?|runs|treinos?|treinamentos?|execuções)\b[^.?!]{0,40}"
    r"(?:\b(?:wast|desperdi[cç]|gastam mais|perdem? mais)|\blos[et]s? (?:the )?most"
    r"|gpu.(?:hours|time)|horas de gpu)"
    r"|\b(?:gpu.hours|horas de gpu)\b[^.?!]{0,40}\b(?:wast|los[eit]|desperdi[cç]|perd)"
    r"|\b(?:wasted|lost) gpu.hours|\bfleet (?:view|report|ranking)"
)
LIVE = _any_case(
    r"\b(?:what|how)(?: is|['\u2019]s) (?:it|(?:the|my|our) (?:job|run|training)) doing"
    r"(?: (?:right )?now|\W*$)|\blive view|\bwatch (?:it|(?:the|my) (?:job|run)) live"
    r"|\bo que (?:ele |(?:o|meu|o meu) (?:treino|job|treinamento) )?est[aá] fazendo agora"
    r"|\bcomo (?:est[aá]|vai) o (?:meu )?(?:treino|job|treinamento) agora|\bao vivo\b"
)
GATE = _any_case(
    r"(?=.*(?:\bwait|\bespera))"
    r"(?=.*\b(?:fail|break|block|gate|falh[ae]r?|quebr[ae]r?|reprov[ae]r?)\b"
    r"(?: \w+){0,2} (?:build|ci|pr|merge)\b"
    r"|.*\b(?:build|ci) (?:to |should |deve )?(?:fail|falh[ae]r?|gate|quebrar)\b)"
)
PERCENT = re.compile(r"\b(\d{1,2}(?:[.,]\d+)?) ?%")
TRACK = _any_case(
    r"(?=.*\b(?:input wait|data wait|wait series|espera (?:por|pelos|de) dados))"
    r".*?\b(?:to|in|into|on|no|para o|ao) (tensorboard|wandb|w&b|mlflow)\b"
)
REQUEST = _any_case(
    r"\b(?:how many (?:cpu )?(?:cores|cpus)|how much (?:memory|ram)|quant[oa]s (?:n[uú]cleos|cpus)"
    r"|quanta (?:mem[oó]ria|ram))\b[^.?!]{0,60}"
    r"\b(?:(?:per|each|a|por|cada) gpu|request|ask for|pedir|peço|solicitar|reservar)"
)
_STORES = r"\b(?:nvme|cache|s3|gcs|lustre|gpfs|weka|object storage)\b"
STORAGE_CHOICE = _any_case(
    rf"{_STORES}[^.?!]{{0,40}}\b(?:pay(?: off| for itself|back)?\b|se paga|cheaper|mais barato)"
    rf"|{_STORES} (?:or|ou|vs\.?|versus) (?:\w+ )?{_STORES}[^.?!]{{0,20}}\d ?gpus"
)
WORTH_IT = _any_case(rf"(?=.*{_STORES}).*\b(?:worth|vale|compensa)\b")
CONVERT = _any_case(
    r"(?<!'t )(?<!not )(?<!não )\bconvert(?:a|er)?\b.{0,300}\b(?:to|into|para|em) "
    r"(webdataset|tfrecord|parquet|lmdb|hdf5)"
)
RANKS = _any_case(r"\b([1-9]\d{0,5}) (?:ranks|gpus)\b")
WORKERS = _any_case(r"\b(\d{1,3}) workers\b")
READERS = _any_case(r"\b([1-9]\d{0,5}) (?:readers|leitores)\b")
PERIOD = _any_case(
    r"\b(?:last|past|this|[uú]ltim[oa]s?|n?est[ae]) (?:(\d{1,4}) )?"
    r"(hour|hora|day|dia|week|semana|month|m[eê]s)"
)

# Each needs its noun beside it, since a message may hold several sizes and prices.
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
_SIZE = r"(\d[\d.]{0,12} ?[KMGTP]i?B)"
_PRICE = rf"(?:US|R)?[$€£] ?{_NUMBER}(?![\d.]*\d)"
_PER = r" ?(?:/ ?|per |an? |por |a cada )"
_LINK = r"(?: (?:is|are|of|at|costs?|storage|drives?|cache|de|a|é|tem|custam?|has)|:){0,3} "
_A_MONTH = rf"{_PER}TB(?:-|{_PER})(?:month|m[eê]s)"
_OBJECTS, _FILES = r"(?:s3|gcs|object storage)", r"(?:lustre|gpfs|weka)"
_GIVES = r"(?: (?:gives|delivers|does|reads|at|of|is|entrega|dá|lê|de|a)(?: us| only| só)?|:)? "
_AND_GIVES = rf"(?:{_LINK}[$€£]\S+(?:{_A_MONTH})? (?:and|e))?{_GIVES}{_SIZE}/s"
GPU_PRICE = (
    rf"{_PRICE}{_PER}(?:gpu[- /](?:hour|hora|hr?)\b|hora de gpu|gpu{_PER}(?:hour|hora))"
    rf"|\b(?:gpu|(?:a|each|cada) gpu){_LINK}{_PRICE}{_PER}(?:hour|hora|hr?)\b"
    rf"|\bgpu.hour{_LINK}{_PRICE}"
)
COST_FIGURES = {
    "dataset_bytes": rf"{_SIZE} (?:of |de )?(?:data ?set|data\b|dados|corpus)"
    rf"|(?:data ?set|data|dados|corpus){_LINK}{_SIZE}(?!/| (?:per|a|each|por) )",
    "epochs": r"\b([1-9]\d{0,5}) (?:epochs|[eé]pocas)",
    "gpu_price": GPU_PRICE,
    "supply": rf"(?:storage|nfs|supply|armazenamento)(?<!object storage){_GIVES}{_SIZE}/s",
    "object_supply": rf"{_OBJECTS}{_AND_GIVES}",
    "filesystem_supply": rf"{_FILES}{_AND_GIVES}",
    "cache_bytes": rf"{_SIZE} (?:of |de )?(?:nvme|cache)(?: \w+)?{_PER}(?:node|n[oó])\b",
    "nvme_price": rf"nvme{_LINK}{_PRICE}{_PER}TB(?!(?:-|{_PER})(?:month|m[eê]s))",
    "object_price": rf"{_OBJECTS}{_LINK}{_PRICE}{_A_MONTH}",
    "filesystem_price": rf"{_FILES}{_LINK}{_PRICE}{_A_MONTH}",
    "request_price": rf"{_PRICE}{_PER}(?:1000|mil|thousand) (?:reads|requests|leituras|gets)",
}
_A_SECOND = rf"([1-9]\d{{0,6}}) (?:samples|images|amostras|imagens){_PER}(?:s|sec|second|segundo)\b"
GPU_RATE = rf"{_A_SECOND}{_PER}gpu\b|\b(?:each|cada) gpu \w+ {_A_SECOND}"
CHECKPOINTS = _any_case(
    rf"(?:{_SIZE} checkpoints?|checkpoints? (?:of|de) {_SIZE}) (?:every|a cada) {_NUMBER} ?([smh])"
)

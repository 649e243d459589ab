"""The patterns that read English or Portuguese: in users' messages, and in the guides.

None of them is run on a report. To answer more questions, improve a guide.
platform_patterns.py has those of the questions that a command answers.
"""

import re
from collections.abc import Mapping
from functools import partial

from stoker.advisor.judging.fixes import Need

_any_case = partial(re.compile, flags=re.IGNORECASE)

# --- The parts of a message
REQUEST = _any_case(
    r"\?|\b(i|my|our|we|why|slow\w*|ages|forever|hangs?|stuck|crash(es)?|fails|dies|help"
    r"|profile|measure|diagnose|eu|meu|minha|lent[oa]|trava\w*|demora\w*|ajuda)\b"
)
CLAUSE_END = re.compile(
    r"[.;!]\s+|(?<=\?)\s+|,? (?:but|so|mas|então) |,\s+(?=and |e |wh|how |o qu|como )"
)
# Requests, which the glossary of symptoms lacks.
PORTUGUESE_REQUEST = _any_case(r"(?:oi|olá|otimize|ajuste|aplique|meça|melhorou)\b")
FOLDER = re.compile(r"""\b(?:in|from|em|na pasta|folder|directory) [`"']?([^\s`"',?]+)""")
# Where the command stops and the sentence goes on.
VERBS = _any_case(
    r"is|isn't|was|are|has|had|takes?|took|taking|runs?|ran|running|seems?|feels?|looks?|gets?"
    r"|got|became|keeps?|hangs?|hanging|freezes|stalls|crawls|crashe[sd]|fails|dies|uses|shows"
    r"|gives|spends|waits|starves|leaves|needs|does|doesn't|won't|can't|never|barely|slow\w*|so"
    r"|too|very|stuck|faster|again|please|está|esta|tá|é|fica|ficou|demora\w*|leva|trava\w*|roda"
    r"|usa|parece|anda|não|muito|tão|lent[oa]|it|it's|its|why|what|how"
)
LINK_WORDS = _any_case(
    r"and|but|or|on|in|at|to|for|with|without|from|when|which|that|because|since|after|the|a|an|my"
    r"|our|i|we|only|just|still|now|here|today|\w+(?:ally|ibly|ously|fully|denly)|really|always"
    r"|can|could|e|mas|com|sem|em|no|na|de|do|da|que|para|por|quando|o|meu|minha|só|\w+mente"
    r"|-|--?[\u2013\u2014]|[\u2013\u2014]"
)

# --- What a message asks for
PID = _any_case(
    r"^([1-9]\d{0,6})$|(?<!worker \()\b(?:pid|attach(?: to)?)(?: is| é)?[\s:=#]*"
    r"([1-9]\d{0,6})\b"
    # A low number after "process" is a rank or a count.
    r"|\bprocess(?:o| id)? #?([1-9]\d{2,6})\b"
)
CHECK_GPUS = _any_case(
    r"^(?:please |can you )?(?:check|sample|show|watch|measure|look at|how busy|verifi\w+|meça)"
    r"(?: \w+){0,3} gpus?(?: \w+){0,2}\W*$"
)
CONSUMER_GROUP = _any_case(
    r"\b(?:group(?:[._ ]id)?|grupo)(?: is| é| named| called)?[\s:=]+([`'\"]?)([\w.-]*\w)"
)
ABOUT_STORAGE = _any_case(
    r"(?<![\w/.-])(?:storage|disks?|disco|nfs|lustre|mount|bandwidth|throughput|latency|iops"
    r"|how fast|fast enough|read speed|benchmark)(?![\w/-])"
)
ABOUT_DECODERS = _any_case(r"(?<![\w/.-])(?:decoders?|decodificador\w*)(?![\w/-])")
ABOUT_FORMATS = _any_case(
    r"\b(?:which|what|best|fastest|race|compare|qual|melhor)(?: \w+)? formato?s?\b"
    r"(?! is (?:it|th))"
)
AGAIN = _any_case(
    r"(?:(?:ok(?:ay)?|yes|sim|done|fixed it|now|please|fine|sure|go ahead and|you (?:can|may)"
    r"|(?:can|could) you|agora|pode)\W*)*"
    r"(?:yes|sim|go ahead|re-?run(?: it)?|(?:run|measure|profile) (?:it|the job)|rodar|medir"
    r"|(?:(?:run|measure|try|profile|rode|rodar|meça|medir)(?: it)? )?(?:again|de novo|novamente))"
    r"(?:\W+(?:please|now|agora))?\W*"
)
MEASURE = _any_case(r"measure|profile|meça|medir")
SMALL_WORDS = (
    "a about and any are be best biggest bottleneck can cause change could details did do does "
    "explain faster find first fix found go how i improve is it job make me mean means more my "
    "next now ok okay plan please problem recommend report result results s should slow so speed "
    "step steps suggest summarize summary tell that the then this to try up verdict was we what "
    "which why would wrong you acelerar agora como conserto corrigir corrijo devo e eu explique "
    "faço fazer gargalo isso o plano por posso primeiro qual que quê resolver resolvo significa é "
    "help hello hi its model run too train training very "
    "está lento meu muito oi olá treinamento treino"
)
_POLITE = r"(?:(?:ok|yes|sim|now|please|can you|could you|go ahead and)\W+)*"
TUNE = _any_case(
    rf"{_POLITE}(?:tune|prove|optimi[sz]e|try(?= th)|fix|ajuste|otimize|conserte|corrija)"
    r"(?: (?:it|that|this|them|(?:the|my|that) (?:fix|fixes|plan|job|loader)|isso))?"
    r"(?: works| helps)?(?:\W+(?:please|now|for me))?(?:\W+(?:but|without|mas|sem)\b.*)?\W*"
)
COMPARE = _any_case(
    rf"{_POLITE}(?:compare(?: (?:them|(?:the|both)(?: two| last two)? runs|before and after))?"
    r"|how (?:do|does|did) [\w ]{1,30} compare|what(?: has|'s)? changed"
    r"|did (?:it|that) (?:help|work)|is it (?:faster|better)(?: now)?|melhorou)\W*"
)
APPLY = _any_case(rf"{_POLITE}(?:apply|aplique)(?: it| that| the (?:fix|diff))?\W*")
GPUS = _any_case(r"\b([1-9]\d{0,5}) ?(?:x ?)?(?:gpus|[abhv][12]00s)\b")
ABOUT_SCALING = _any_case(r"\b(?:size|sizing|scale|need|needs|take|enough|dimension\w+)\b")
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
# Each needs its noun beside it, since a message may hold several sizes and times.
SIZING_FIGURES = {
    "sample_bytes": r"(\d[\d.]* ?[KkMG]i?B) (?:(?:per|a|each|por) )?(?:sample|image|amostra|imagem)"
    r"|(?:samples?|images?|amostras?|imagens) (?:of|are|is|de) (\d[\d.]* ?[KkMG]i?B)",
    "batch": r"(?:batch(?:es)?(?:[ _]size)?|lotes?)(?: of| is| de)?[ =:]+(\d{1,7})\b",
    "step_ms": rf"{_NUMBER} ?ms (?:(?:per|a|each|por) )?(?:step|passo)"
    rf"|(?:steps?(?: time)?|passos?) (?:of |is |takes? |de )?{_NUMBER} ?ms",
}
WHAT_IF = _any_case(
    r"\b(?:should|would|will|do|does|is it worth|what if|what about|how about|devo|vale|adianta"
    r"|ajuda\w*|e se)\b[^.?!]*\?"
)
# "What does pin_memory do?" asks for a guide.
ASKS_MEANING = _any_case(r"\b(?:what (?:does|do|is)|how (?:does|do)|why|o que|por que)\b")
# A library that a user may ask about. Its guides are those with its name in their title.
LIBRARY = _any_case(r"\bdali\b(?![./]\w)")
FEEDS_FASTER = _any_case(
    r"workers|prefetch|\bdali\b|\bssd|nvme|webdataset|lmdb|ffcv"
    r"|(?:faster|local) (?:disk|storage)|disco (?:local|mais r)"
)
COMPUTES_FASTER = _any_case(
    r"(?:faster|better|bigger|newer|more) gpus?|mixed.precision|\bamp\b|torch\.compile"
    r"|gpus? (?:mais r|melhor)|mais gpus|precisão mista"
)
# A question on what a model learns finds guides too, by words such as "loss" and "epoch".
ABOUT_LEARNING = _any_case(
    r"\b(?:nans?\b|accuracy|overfit\w*|underfit\w*|diverg\w+|converg\w+|hyperparam\w+"
    # Portuguese, put into English word by word, has its rate first.
    r"|learning rate|rate learning"
    r"|loss (?:\S+ ){0,3}(?:decreas|go(?:es|ing)? down|drop|plateau|explod|stuck))"
)

# --- What cannot change
# "I can't get it above 30%" is a symptom, so the verb must be one of choice.
FORBIDS = _any_case(
    r"\b(?:can['\u2019]?t|can ?not|mustn['\u2019]?t|must not|won['\u2019]t|unable to"
    r"|(?:no|(?:not|n['\u2019]t) have(?: the)?) (?:permissions?|rights?|way) to"
    r"|(?:not|n['\u2019]t) (?:allowed|able|want|going) to|^(?:please )?(?:don['\u2019]t|do not)"
    r"|without(?= \w+ing\b))"
    r" (?:really |be |easily )?(?:chang|conver|modif|touch|add|buy|install|us(?:e|ing)\b|mov"
    r"|cop[yi]|increas|rais|upgrad|switch|re-?(?:writ|pack|encod|format|shard)|edit|afford"
    r"|suggest|set\b|(?:re)?mount|enlarg|resiz|get(?:ting)? more)"
    r"|\b(?:must|has to|have to|needs? to) (?:stay|remain|keep)\b|\b(?:is|are) not an option"
    r"|\bis fixed at\b|\b(?:format|size) is fixed\b|\bstuck with\b|\bno budget\b"
    r"|\b(?:have|has|there is|there['\u2019]s|are) no (?:local|spare|root|sudo|admin)\b"
    r"|(?:^no|n['\u2019]t have(?: an?y?)?) (?:local|root|sudo|admin)\b|\bdiskless\b"
    r"|\b(?:is|are) (?:capped|locked|fixed) by\b|\bno control over\b"
    r"|\b(?:n[aã]o (?:pode(?:mos|m)?|posso|d[aá] (?:para|pra)|quer(?:o|emos)|[eé] poss[ií]vel"
    r"|(?:tenho|temos) (?:como|permiss[aã]o (?:para|pra|de)))|sem)"
    r" (?:ser )?(?:mud|troc|alter|convert|mex|adicion|compr|instal|us|mov|copi|aument|reescrev)"
    r"(?:[aei]r|[ai]d[oa])\b"
    r"|\bn[aã]o (?:temos|tenho|h[aá]) (?:disco|ssd|nvme|or[cç]amento|verba|(?:acesso )?root|sudo)"
    r"|\b(?:tem|temos|tenho) (?:que|de) (?:manter|ficar|continuar)\b"
)
# As in "I can't add workers without a crash".
SYMPTOM = _any_case(r"\b(?:crash|erro|hang(?:s|ing)?\b|fail|oom\b|kill|freez|slow|trav|lent)")
CONJUNCTION = _any_case(r",? (?:and|as|because|e|porque) |, ")
ALLOWS = _any_case(
    r"\b(?:we|i|you) (?:can|may) (?:now |actually )?(?:change|convert|add|buy|install|copy|raise)\b"
    r"|(?<!n[aã]o )\b(?:podemos|posso) (?:sim )?(?:mudar|trocar|converter|comprar|instalar|copiar)"
)
# How a user names each thing that cannot change.
NEEDS: dict[str, str] = {
    Need.FORMAT: r"format|conver|re-?(?:pack|encod|shard)|layout|jpe?g|png|hdf5|parquet|csv"
    r"|\b(?:chang|modif|touch|rewrit|mud|alter|mex|reescrev)\w+ \w+ "
    r"(?:data(?:set)?|files|dados|arquivos)\b(?! ?loader)",
    Need.HARDWARE: r"hardware|\bbuy|compr|budget|afford|or[cç]amento|verba"
    r"|\b(?:cpus?|cores|n[uú]cleos|ram)\b|machine|m[aá]quina|instance",
    Need.LOCAL_DISK: r"local|nvme|ssd|diskless|\bcop[yi]"
    r"|\bmov\w+ \w+ (?:data|files|dados|arquivos)",
    Need.BATCH_SIZE: r"batch|\blote",
    Need.WORKERS: r"workers",
    Need.FEWER_WORKERS: r"^(?=.*workers)(?!.*\b(?:add|more|rais|increas|mais|adicion|aument))",
    Need.LIBRARIES: r"instal|dependenc|librar|bibliotec|dali",
    Need.SHARED_MEMORY: r"shm|shared memory|mem[oó]ria compartilhada|\bpod\b|docker|\bipc",
    Need.OPEN_FILES: r"ulimit|(?:file|descriptor) limit",
    Need.MOUNTS: r"mount|montagem|\b(?:root|sudo|admin)\b",
}

# --- What the user has tried, and the state of their job
TRIED = _any_case(
    r"(?<!n't )(?<!not )(?<!não )(?<!never )"
    r"\b(?:already(?! allocated)|tried(?! to allocate)|já|tent(?:ei|amos)|test(?:ei|amos))\b"
)
IN_VAIN = _any_case(
    r"(?:n['\u2019]?t|\bnot|\bneither|\bnothing|\bnone)(?: \w+){0,2}"
    r" (?:help|fix|solve|improve|change[sd]? (?:any|a thing|much)|make (?:a|any|much)\b)"
    r"|\bno (?:\w+ )?(?:change|difference|effect|gain|improvement|luck|speed-?up|avail)"
    r"|\b(?:changed|did|does) nothing|\b(?:just|only) (?:made|makes|delay)"
    r"|\b(?:n[aã]o|nada|nenhum\w*) (?:ajud|adiant|resolv|melhor|mudou|fez dif)|\bcontinua igual"
    r"|\bsem (?:efeito|sucesso)|=True\b.*\b(?:slower|worse|mais lent|pior)"
)
WORKED = _any_case(
    r"\b(?:works|worked|helps|helped|fixed it|solved it"
    r"|(?:is|was|['\u2019]s) (?:much )?(?:fast|fine)"
    r"|funcion(?:a|ou)|resolveu|ajudou|ficou (?:mais )?r[aá]pido)"
)
BACKFIRED = _any_case(
    r"\b(?:worse|slower|error|crash|fail|hang|freez|oom|pior|mais lent|erro|trav)"
)
_MORE = r"\b(?:more|rais\w+|increas\w+|add\w*|bump\w*|doubl\w+|larger|bigger|mais|aument\w+)"
_LOCAL_DISK = r"\b(?:(?:local )?(?:nvme|ssd)(?: local)?|local disk|disco local)"
# How a user names an attempt, for each kind of advice in ADVICE.
ATTEMPTS = {
    "workers": rf"{_MORE}(?: \w+){{0,3}} `?(?:num_)?workers"
    r"|workers`?(?: from \d+)?(?: to | up to | para | ?= ?)(?:[4-9]|\d\d)",
    "local_disk": _LOCAL_DISK,
    "packing": r"\b(?:shards|webdataset|lmdb|tfrecords?)\b",
    "larger batch": rf"{_MORE}(?: \w+){{0,2}} batch",
    "prefetching": r"prefetch",
    "shared_memory": r"shm.size|ipc[= ]host"
    rf"|{_MORE}(?: \w+)? (?:\S*shm|shared mem|mem[oó]ria comp)",
    "timeouts": rf"{_MORE}(?: \w+){{0,2}} timeout",
    "mixed precision": r"mixed.precision|\bamp\b|autocast|precis[aã]o mista",
}
_MEMORY_SHORT = (
    r"(?<!cuda )(?<!gpu )\b(?:out of (?:memory|ram)|oom(?:.?kill\w*)?)\b|bus error|signal: killed"
    r"|exceed\w* (?:\w+ )?memory|\b(?:sem|falta de) (?:mem[oó]ria|ram)\b"
)
_MEMORY_GROWS = (
    r"(?<!cuda )(?<!gpu )\b(?:ram|rss|mem[oó]r(?:y|ia))(?: (?!gpu)\w+){0,3}"
    r" (?:grow|climb|creep|ris(?:e|ing)|increas|jump|fill|leak|cresc|estour|sobe|aument|salt)\w*"
    r"|\bvazamento de mem[oó]ria"
)
_HANDOVER_FAILS = (
    r"items of ancdata|too many open files|unable to (?:write to file|open shared memory)"
    r"|(?:out of|insufficient) (?:shared memory|file descriptors)|arquivos abertos demais"
)
_WORKERS_HURT = (
    rf"{_MORE}(?: \w+){{0,2}} `?(?:num_)?workers`?(?: \w+){{0,4}}"
    r" (?:slower|worse|pior|mais lent)\w*"
    r"|(?:slower|worse|pior\w*|mais lent\w+) (?:with|the|com|quanto) (?:more|mais) workers"
    r"|workers ?= ?0`?(?: \w+){0,2} (?:faster|mais r[aá]pido)"
)
_GPU_MEMORY_SHORT = r"\b(?:cuda|gpu) (?:out of memory|oom)"
_CORES_FULL = (
    r"\b(?:all (?:\w+ ){0,2}(?:cores|cpus)|every core|todos os (?:\w+ )?n[uú]cleos)(?: \w+){0,3}"
    r" (?:100|9\d) ?%|\b(?:cores|cpus?) (?:is|are) (?:all )?(?:maxed|pegged|saturated)"
    r"|\b(?:all (?:\w+ ){0,2}cores|every core|todos os (?:\w+ )?n[uú]cleos)(?: \w+){0,2}"
    r" (?:busy|full|maxed|pegged|ocupados|lotados)|load average is (?:\w+ )?(?:above|over|higher)"
    r"|\b(?:the|as) cpus(?: \w+){1,3} (?:100|9\d) ?%"
)
_CORES_SHARED = (
    r"\bworkers(?: \w+){0,4} (?:share|on) (?:one|a single|the same) (?:cpu|core)\b"
    r"|\bonly (?:\d|one|two) of (?:\w+ ){1,2}cores\b(?=[^.]*\bworkers)"
    r"|\bworkers(?: \w+){0,3} (?:no mesmo|em um (?:só|único)) n[uú]cleo"
)
# More readers make its head seek more.
_ONE_HARD_DRIVE = (
    r"\b(?:on|num|no|em)(?: an?| um| one)? (?:hdd?|(?:hard|spinning|mechanical) (?:disk|drive)"
    r"|disco r[ií]gido)\b"
)
_REBALANCES = r"\brebalan[cç]\w+"
_SHAPES_VARY = (
    r"\b(?:(?:sizes?|shapes?|width|resolutions?) (?:var(?:y|ies)|changes?|differs?)"
    r"|(?:var(?:iable|ying)|different)[ -](?:\w+ )?(?:size|shape|resolution)\w*"
    r"|tamanhos? (?:vari|diferente)\w*)"
)
_BUCKET_THROTTLES = r"\b(?:503|429) (?:slow|err|too)\w*|(?-i:SlowDown)|too many requests"
_DATA_IS_LOCAL = rf"\b(?:is|are|lives?|est[aã]o?|ficam?) (?:on|no|em)(?: an?| um)? {_LOCAL_DISK}"
_STORAGE_IS_IDLE = (
    r"\b(?:disks?|storage|discos?) (?:is|are|sits?|est[aã]o?|ficam?)(?: \w+)? (?:idle|ocios\w+)"
    r"|\b(?:all|already|entirely|j[aá]|tod[oa]s?) (?:in|na) (?:ram|memory|mem[oó]ria)\b(?![^.]*\?)"
)
ROOMY_SHM = (
    r"(?:/dev/)?shm`?(?: \w+){0,2} \d+ ?gi?b?\b.{0,30}"
    r"\b(?:never|barely|empty|unused|nunca|vazio)[^.,]*"
)
NO_DATA_WAIT = (
    r"\b(?:data[ _](?:loading )?(?:time|wait)|tempo de dados)(?: is| é)?"
    r" (?:(?:almost|near|nearly|about|only|quase) )?"
    r"(?:zero|negligible|[01](?:\.\d+)? ?ms|0[.,]00\d* ?s\b)"
    r"|\b(?:loading|preprocessing) (?:is|are|takes?)(?: only| just)? a (?:tiny|small|negligible)"
    r" (?:fraction|share|part)"
)
_FAKE_DATA = r"\b(?:(?:synthetic|dummy|fake) (?:data|inputs?|batch(?:es)?)|dados sint[eé]ticos)"
_FAKE_DATA_IS_SLOW = (
    rf"{_FAKE_DATA}(?: \w+){{0,4}} (?:(?:just|still) (?:as )?slow|no faster"
    r"|same (?:speed|step time)|continua (?:igual|lent\w+))"
)
_FAKE_DATA_IS_FAST = (
    rf"{_FAKE_DATA}(?: (?!no\b|not\b|não\b)\w+){{0,5}}"
    r" (?:faster|fast\b|r[aá]pid\w+|(?:9\d|100) ?%)"
)
_LONG_DATA_WAIT = (
    r"\b(?:data ?load(?:ing|er)|data time|loading|carregamento)(?: still| ainda)?"
    r" (?:takes|is|leva|toma)(?: about| over)? [3-9]\d ?%"
    r"|\b(?:[3-9]\d ?%|most|nearly all) of (?:\w+ ){0,2}(?:time|step)(?: \w+){0,3}"
    r" (?:loading|enumerate\(DataLoader\)|data ?loader|waiting for (?:data|batches))"
)
_GPU_USE = r"\bgpus?(?: (?!mem)[^\W\d]+){0,4} ~?"
# Only if nothing after the figure says that the GPU also rests.
GPU_BUSY = (
    rf"{_GPU_USE}(?:9[5-9]|100) ?%(?![\s\S]*"
    r"(?:%|\b(?:0|zero|drop|dip|idle|wait|paus|stall|data|load|cai|ocios|esper|dados)))"
)
_GPU_IDLE = (
    rf"{_GPU_USE}(?:[1-5]?\d ?%(?! (?:of|da|de|slower|faster|mais))"
    r"|(?<!not )(?<!n't )(?<!never )(?<!não )(?:idles?|starv\w+|ociosas?|paradas?)\b)"
    r"|\b(?:low gpu (?:utili[sz]ation|usage)"
    r"|(?:utili[sz]ation|gpu usage) (?:is low|(?:falls|drops) to (?:0|zero)\b))"
)
# The input keeps up only then: "the GPU is at 99% after the first epoch".
PART_OF_THE_TIME = _any_case(
    r"\b(?:when|until|at first|(?:first|second|later) epochs?|sometimes|used to|spikes?|subset"
    r"|(?:with|on|from) (?:\w+ ){0,2}(?:data|ssd|nvme|disk),? the (?:gpu|data)"
    r"|quando|no come[cç]o|(?:primeira|segunda) [eé]poca|[aà]s vezes)\b"
    rf"|{_FAKE_DATA}"
)
WONDERING = _any_case(r"\?|\b(?:if|should|would|without|se|sem|devo)\b")
# What a user may report, and the kinds of advice that would then do harm or nothing.
STATES = {
    _MEMORY_SHORT: ("workers", "prefetching", "larger batch"),
    _MEMORY_GROWS: ("workers", "prefetching", "larger batch", "persistent workers"),
    _HANDOVER_FAILS: ("workers", "prefetching"),
    _WORKERS_HURT: ("workers",),
    _GPU_MEMORY_SHORT: ("larger batch",),
    _CORES_FULL: ("workers", "prefetching", "fewer launches"),
    _CORES_SHARED: ("workers",),
    _ONE_HARD_DRIVE: ("more requests",),
    _REBALANCES: ("partitions",),
    _SHAPES_VARY: ("autotuning",),
    _STORAGE_IS_IDLE: ("local_disk", "packing"),
    _BUCKET_THROTTLES: ("workers", "more requests"),
    _DATA_IS_LOCAL: ("local_disk",),
    ROOMY_SHM: ("shared_memory",),
    NO_DATA_WAIT: ("workers", "prefetching", "faster input"),
    _FAKE_DATA_IS_SLOW: ("workers", "prefetching", "faster input"),
    GPU_BUSY: ("workers", "faster input"),
    _FAKE_DATA_IS_FAST: ("faster model", "fewer launches"),
    _LONG_DATA_WAIT: ("faster model", "fewer launches"),
    _GPU_IDLE: ("faster model",),
}
DENIAL = _any_case(r"(?:n't|\b(?:no|not|never|without|não|nunca)) (?:\w+ ){0,2}$")

# --- How a guide words each kind of advice
ADVICE = {
    "format": r"\b(?:convert(?: once| (?:the |them|it))|(?:re-?)?pack"
    r"|re-?(?:write|encode|chunk|shard|save)|transcode|h5repack"
    r"|write (?:equal|groups|at least))\b"
    r"|(?<!before )\b(?:resiz|downscal|decod|resampl)(?:e|ed|ing)\b[^.]{0,40}"
    r"\b(?:once|offline|ahead|beforehand)"
    r"|(?<!the )\b(?:store|write|save|cut) [^.]{0,40}"
    r"\b(?:shards|format|chunks|row groups|tiled|(?<!, )as \w+)"
    r"|\b(?:converta(?: uma vez|-| [oa]s? )|(?:re)?empacot(?:e|ar)\b|regrave|recodifique"
    r"|grave (?:grupos|pelo menos))"
    r"|\b(?:redimensione|decodifique|reamostre)\b[^.]{0,40}\b(?:uma (?:só )?vez|offline)"
    r"|\b(?:guarde|grave|salve|armazene)\b[^.]{0,40}"
    r"\b(?:shards|formato|chunks|row groups|como \w+)",
    "packing": r"\b(?:pack|empacot(?:e|ar))\b",
    "hardware": r"\b(?:more|faster|add|request|ask for|buy) (?:\w+ )?"
    r"(?:cpus?|cores|ram|storage|disks?)\b"
    r"|cpus-per-task|\b(?:larger|bigger) (?:machine|instance|node)"
    r"|\b(?:mais|(?:adicione|peça|compre)(?: \w+){0,2}) (?:cpus?|núcleos|ram|discos?)\b"
    r"|\b(?:máquina|instância|nó) maior|\b(?:discos?|armazenamento) mais rápido",
    "local_disk": r"\b(?:copy|stage|move|cache|put|unpack|keep|write|save)\b[^.]{0,60}"
    r"\b(?:local|nvme|ssd)"
    r"|\b(?:copie|mova|leve|ponha|coloque|extraia|mantenha|guarde|grave|salve)\b[^.]{0,60}"
    r"\b(?:local|nvme|ssd)",
    "batch_size": r"\b(?:larger|bigger|smaller|raise|lower|increase|reduce) (?:the )?`?batch"
    r"|\b(?:aumente|diminua|reduza) o (?:tamanho do )?`?(?:batch|lote)"
    r"|(?<!-)\b(?:batch|lote) (?:maior|menor)",
    "larger batch": r"\b(?:larger|bigger|raise|increase) (?:the )?`?batch"
    r"|\baumente o (?:tamanho do )?`?(?:batch|lote)|(?<!-)\b(?:batch|lote) maior",
    "workers": r"\b(?:more|add|raise|increase) `?(?:num_)?workers|num_workers ?(?:=|to|para) ?[1-9]"
    r"|too few workers|\b(?:mais|adicione|aumente|faltam) (?:os? )?`?(?:num_)?workers",
    "fewer_workers": r"\b(?:use fewer|lower|reduce|use menos|reduza|diminua) (?:os? )?`?\w*workers",
    "prefetching": r"\b(?:make|raise|increase|faça|aumente) [^.]{0,20}prefetch_factor",
    "more requests": r"(?:reads|requests) in flight|mais leituras em paralelo"
    r"|overlap reads|sobrepor leituras",
    "persistent workers": r"persistent_workers=True|(?:give|with) [^.]{0,30}persistent workers"
    r"|(?:dê|com) [^.]{0,30}workers persistentes",
    "partitions": r"add partitions|adicione partições",
    "autotuning": r"cudnn\.benchmark = True",
    "libraries": r"\b(?:install|instale|dali|pillow-simd|turbojpeg|torchcodec|kornia|ffcv)\b",
    "shared_memory": r"shm-size|emptyDir|\b(?:enlarge|aumente o|reserve no) `?/dev/shm"
    r"|\ballow ranks",
    "open_files": r"(?:higher|raise|aumente o) `ulimit",
    "mounts": r"nconnect|actimeo|read_ahead_kb",
    "timeouts": r"(?:longer|aumentar o) `timeout",
    "faster input": r"fix the slowest stage|corrija a etapa mais lenta",
    "faster model": r"leave the loader alone|deixe o loader como está",
    "fewer launches": r"launch fewer|lance menos",
    "mixed precision": r"mixed precision|precisão mista",
}
# "Remove `empty_cache()`" is no advice to call it.
UNDOES = _any_case(r"\b(?:remove|lower|take|never|tire|remova|reduza|nunca)\b")


def kinds_in(text: str, table: Mapping[str, str]) -> frozenset[str]:
    """Returns the keys of the table whose patterns occur in the text."""
    return frozenset(str(kind) for kind in table if re.search(table[kind], text, re.IGNORECASE))

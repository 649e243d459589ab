"""The built-in advisor's own words, in English and Brazilian Portuguese."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.advisor.agent import patterns
from stoker.advisor.agent.messages import clauses

# Code, paths, options and file names are in no language.
_NOT_WORDS = re.compile(r"`[^`]*`|(?<!\S)[-@]\S*|\S*(?:[/=_]|\.\w)\S*")
_MAX_JUDGED_CHARS = 1000


@dataclass(frozen=True)
class Phrase:
    """A sentence in both languages. Calling it picks one, and fills in its blanks."""

    en: str
    pt: str

    def __call__(self, language: str, **values: object) -> str:
        return (self.pt if language == "pt" else self.en).format(**values)


def language_of(messages: Sequence[str]) -> str:
    """Returns the language of the latest message that shows one, as a command or paste does not."""
    # Its word lists take a moment to import, which the screen must not wait for.
    from stoker.knowledge.words import language

    for message in reversed(messages):
        words = _NOT_WORDS.sub(" ", " ".join(clauses(message))[:_MAX_JUDGED_CHARS])
        if patterns.PORTUGUESE_REQUEST.match(words):
            return "pt"
        if not message.startswith("/") and (found := language(words)):
            return found
    return "en"


NO_MODEL = Phrase(
    "No language model is connected, so the built-in advisor answers. To connect one, "
    "set OPENAI_API_KEY, or OPENAI_BASE_URL and STOKER_MODEL for a server of your own.",
    "Nenhum modelo de linguagem está conectado, então quem responde é o consultor embutido. Para "
    "conectar um, defina OPENAI_API_KEY, ou OPENAI_BASE_URL e STOKER_MODEL para um servidor seu.",
)
OFFER = Phrase(
    "To know rather than guess, tell me the command that starts the job, or its PID, and I will "
    "measure it.",
    "Para ter certeza, diga o comando que inicia o treino, ou o PID dele, e eu meço.",
)
DONT_KNOW = Phrase(
    "I don't know. My guides cover slow and stuck training jobs. Describe a symptom, paste an "
    "error, or give me the job's command, as in `python train.py is slow`.",
    "Não sei. Meus guias tratam de treinos lentos ou travados. Descreva um sintoma, cole um erro "
    "ou diga o comando do treino, como em `python train.py está lento`.",
)
NOTHING_MEASURED = Phrase(
    "I have not measured anything yet. A slow job most often waits for its data (guide "
    f"`gpu-starvation`), but it may also wait for other ranks or for its own Python. {OFFER.en}",
    "Ainda não medi nada. Um treino lento quase sempre espera pelos dados (guia `gpu-starvation`), "
    f"mas também pode esperar por outros ranks ou pelo próprio código Python. {OFFER.pt}",
)
NOTHING_TO_TUNE = Phrase(
    "Tuning starts the job several times, so I need its command, as in `tune python train.py`.",
    "O ajuste inicia o treino várias vezes, então preciso do comando, como em "
    "`otimize python train.py`.",
)
NOTHING_TO_PROVE_ON = Phrase(
    "A proof starts the job several times, so I need its command too, as in "
    "`prove fix.patch on python train.py`.",
    "A prova inicia o treino várias vezes, então preciso também do comando, como em "
    "`prove fix.patch em python train.py`.",
)
NOTHING_TO_COMPARE = Phrase(
    'That takes two measurements: make the change, then say "measure again". '
    "`/compare BEFORE AFTER` takes any two saved runs.",
    'Para isso preciso de duas medições: faça a mudança e diga "meça de novo". '
    "`/compare ANTES DEPOIS` aceita duas execuções salvas quaisquer.",
)
NOTHING_TO_APPLY = Phrase(
    'No fix has been proven yet. After a run, "tune it" looks for one.',
    'Nenhuma correção foi comprovada ainda. Depois de uma medição, diga "otimize" e eu procuro.',
)
SIZE_NEEDS_MORE = Phrase(
    "The measurement lacks a figure that sizing needs. Add it yourself, as in "
    "`/size --job last --gpus 64 --sample-bytes 110k`.",
    "Falta na medição um número de que o dimensionamento precisa. Informe-o, como em "
    "`/size --job last --gpus 64 --sample-bytes 110k`.",
)
NOT_RUN = Phrase("Nothing was run.", "Nada foi executado.")
DECLINED = Phrase(
    "Nothing was run. Describe the symptom, and I will answer from the guides.",
    "Nada foi executado. Descreva o sintoma, e eu respondo com base nos guias.",
)

NOTED = Phrase(
    "Noted: I will leave out advice that goes against that.",
    "Anotado: vou deixar de fora os conselhos que contrariem isso.",
)
NOTED_ONLY = Phrase(
    "Noted, but I don't know which advice that rules out, so check each fix against it.",
    "Anotado, mas não sei quais conselhos isso exclui, então confira cada correção.",
)
LIFTED = Phrase("Noted: that is allowed.", "Anotado: isso é permitido.")
LEFT_OUT = Phrase(
    "Some fixes are left out, as you said “{words}”.",
    "Deixei algumas correções de fora, pois você disse “{words}”.",
)

POSSIBLE_CAUSES = Phrase(
    "Possible causes, from the guides and not from a measurement. Check one before you fix it:",
    "Causas possíveis, segundo os guias e sem medição. Confirme cada uma antes de corrigir:",
)
TOO_VAGUE = Phrase(
    "That is too little to name a cause. Does the job run slowly, hang or crash? How busy are the "
    "GPU and the CPUs, and where is the data?",
    "Isso é pouco para apontar uma causa. O treino fica lento, trava ou falha? Qual é o uso da GPU "
    "e das CPUs, e onde estão os dados?",
)
NO_CLOSE_GUIDE = Phrase(
    "None of my guides matches that closely, so what follows may not apply.",
    "Nenhum dos meus guias trata exatamente disso, então o que segue pode não se aplicar.",
)
GUIDE = Phrase("guide `{id}`", "guia `{id}`")
IN_ENGLISH = Phrase("", " Este guia não tem tradução, então é citado em inglês.")
RISK = Phrase(" Risk: {risk}", " Leia antes o risco que o relatório descreve.")
CHECK = Phrase("Check.", "Como confirmar.")
FIX = Phrase("Fix.", "Correção.")
CAVEAT = Phrase("But.", "Ressalva.")
WHOLE_GUIDE = Phrase(
    "`/guides {id}` shows the whole guide.", "`/guides {id}` mostra o guia original."
)

LAST_OUTPUT = Phrase("Its last output: {line}", "A última saída dele: {line}")
START_HERE = Phrase("**Start here:** {action}", "**Comece por aqui:** {action}")
OFFER_TUNING = Phrase(
    'Say "tune it", and I will try fixes on the job and prove the best.',
    'Diga "otimize", e eu testo correções no próprio treino e comprovo a melhor.',
)
OFFER_APPLYING = Phrase(
    'Say "apply it", and I will write that diff to your files.',
    'Diga "aplique", e eu gravo esse diff nos seus arquivos.',
)
INPUT_KEEPS_UP = Phrase(
    "No: the job waits for data only {share:.0%} of the time, and that is all that there is to "
    "gain from faster input.",
    "Não: o treino espera pelos dados só {share:.0%} do tempo, e isso é tudo o que se ganharia com "
    "uma entrada mais rápida.",
)
INPUT_COMES_FIRST = Phrase(
    "Not much, yet: the job waits for data {share:.0%} of the time, and a faster model would only "
    "wait longer.",
    "Por enquanto, pouco: o treino espera pelos dados {share:.0%} do tempo, e um modelo mais "
    "rápido só esperaria mais.",
)
NOTHING_FOR_LIBRARY = Phrase(
    "No wait for image decoding was seen, so {library} would not help here.",
    "Não se viu espera por decodificação de imagens, então o {library} não ajudaria aqui.",
)
LIBRARY_NOT_ADVISED = Phrase(
    "{reason}", "O {library} não é indicado aqui: o relatório dá o motivo, em “Not advised”."
)
LIBRARY_IN_PLAN = Phrase("{action}", "Sobre o {library}, leia o item {n} do plano.")
SEE_REPORT = Phrase(
    "The report above has all that was measured.",
    "Os detalhes estão no relatório, em inglês.",
)
MEASURE_AGAIN = Phrase(
    'After a change, say "measure again".', 'Depois de uma mudança, diga "meça de novo".'
)
EXPORT = Phrase("`/export plan.md` saves the plan.", "`/export plano.md` salva o plano.")
BASES = {
    "measured": Phrase("measured", "medido"),
    "predicted": Phrase("predicted", "previsto"),
    "guide": Phrase("going by the guide", "segundo o guia"),
}

_GATE = "`stoker run --steps 200 --max-input-wait {percent:g} -- COMMAND`"
HOW_TO_GATE = Phrase(
    f"Put {_GATE} in the build. It exits with status 1 if the job waits for data more than "
    "{percent:g}% of the time, or if the wait is unknown. `stoker analyze` and `stoker compare` "
    "take the same option.",
    f"Ponha {_GATE} no build. Ele sai com status 1 se o treino esperar pelos dados mais de "
    "{percent:g}% do tempo, ou se a espera for desconhecida. `stoker analyze` e `stoker compare` "
    "aceitam a mesma opção.",
)
HOW_TO_TRACK = Phrase(
    "`stoker run --track {tracker} -- COMMAND` writes the input wait and the step time there as "
    "the job runs.",
    "`stoker run --track {tracker} -- COMANDO` grava lá a espera pelos dados e o tempo do passo "
    "enquanto o treino roda.",
)
_PRICING = (
    "`/size --gpus N --sample-bytes BYTES --batch N --step-ms MS --dataset-bytes BYTES --epochs N "
    "--supply BYTES --gpu-price P --nvme-price P --object-price P --filesystem-price P`"
)
HOW_TO_PRICE = Phrase(
    "That depends on your figures, and I assume no price. Give me the GPUs, a sample's size, the "
    "batch, the step's time, the data's size, the epochs, your storage's rate and your prices, "
    f"in a sentence or as {_PRICING}.",
    "Isso depende dos seus números, e eu não suponho nenhum preço. Informe as GPUs, o tamanho da "
    "amostra, o batch, o tempo do passo, o tamanho dos dados, as épocas, a taxa do armazenamento "
    f"e os seus preços, em uma frase ou como {_PRICING}.",
)
HOW_TO_REQUEST = Phrase(
    "That depends on the CPU time that a batch takes (guide `cpu-limits`). A measurement gives "
    f"the cores and the memory as Slurm and Kubernetes lines. {OFFER.en}",
    "Isso depende do tempo de CPU que cada batch consome (guia `cpu-limits`). Uma medição dá os "
    f"núcleos e a memória como linhas do Slurm e do Kubernetes. {OFFER.pt}",
)
NOTHING_TO_REQUEST = Phrase(
    "The measurement does not show a pipeline that is bound by CPU work, so it gives no reason "
    "to request more cores.",
    "A medição não mostra um pipeline limitado por CPU, então não há motivo para pedir mais "
    "núcleos.",
)
REQUEST_CORES = Phrase(
    "For the pipeline to keep up as it is written, request {cores} cores for each GPU.",
    "Para o pipeline dar conta como está escrito, peça {cores} núcleos para cada GPU.",
)
MEMORY = Phrase(" Each needs {gib} GiB of memory.", " Cada uma precisa de {gib} GiB de memória.")
MEMORY_AT_MOST = Phrase(
    " Each needs at most {gib} GiB of memory.", " Cada uma precisa de até {gib} GiB de memória."
)
FOR_A_POD = Phrase("Kubernetes (GPUs in the pod: {gpus})", "Kubernetes (GPUs no pod: {gpus})")
FOLLOW_LIVE = Phrase(
    "To keep watching, run `stoker live` in another terminal.",
    "Para continuar acompanhando, rode `stoker live` em outro terminal.",
)
# In English, the report's summary says it.
JOB_STATES = {
    "starting": "O treino ainda não tem passos suficientes.",
    "running": "O treino está rodando.",
    "stuck": "Faz tempo que nenhum passo termina.",
    "silent": "Faz tempo que nada é gravado: o treino foi morto ou travou.",
    "ended": "O treino terminou.",
}

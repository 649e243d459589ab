"""Every cause that a finding can have. Reports store the ID as a plain string."""

from enum import StrEnum, auto
from typing import NamedTuple

from stoker.advisor.report.schema import Finding, Report


class Cause(StrEnum):
    CHECKPOINT = auto()
    COLLECTIVE = auto()
    CONSUMER_LAG = auto()
    CONTENTION = auto()
    CORRUPT_FILE = auto()
    CORRUPT_SHARD = auto()
    COSTLY_COMPRESSION = auto()
    CPU_LIMIT = auto()
    DALI_PIPELINE = auto()
    DEADLOCK = auto()
    DEBUG_MODE = auto()
    DUPLICATED_SAMPLES = auto()
    FETCH_SETTINGS = auto()
    FILE_DESCRIPTORS = auto()
    GARBAGE_COLLECTION = auto()
    HOST_CODE = auto()
    HOST_TO_DEVICE = auto()
    INHERITED_HANDLE = auto()
    KAFKA_WAIT = auto()
    KERNEL_LAUNCH = auto()
    LOGGING = auto()
    LONG_LOG = auto()
    MEMORY_GROWTH = auto()
    MISPLACED_CACHE = auto()
    NO_PREFETCH = auto()
    OVERSIZED_CHUNKS = auto()
    OVERSIZED_IMAGES = auto()
    PARTITION_SKEW = auto()
    REBALANCE_RISK = auto()
    SHARED_MEMORY = auto()
    SKEWED_PARTITIONS = auto()
    SLOW_BATCH_CODE = auto()
    SLOW_BROKERS = auto()
    SLOW_COLLATE = auto()
    SLOW_DESERIALIZATION = auto()
    SLOW_LOADER = auto()
    SLOW_PRODUCERS = auto()
    SLOW_SAMPLER = auto()
    SLOW_TRANSFORM = auto()
    SMALL_FILES = auto()
    SPARSE_KEYFRAMES = auto()
    STALL = auto()
    STORAGE_BANDWIDTH = auto()
    STORAGE_LATENCY = auto()
    STRAGGLER = auto()
    SYNC_POINT = auto()
    SYNCHRONOUS_COMMIT = auto()
    THREAD_OVERSUBSCRIPTION = auto()
    THROTTLING = auto()
    TOO_FEW_PARTITIONS = auto()
    TOO_FEW_SHARDS = auto()
    TOO_FEW_WORKERS = auto()
    TOO_LITTLE_PREFETCH = auto()
    TOO_MANY_WORKERS = auto()
    UNDERSIZED_CHUNKS = auto()
    UNEVEN_SHARDS = auto()
    WORKER_KILLED = auto()
    WORKER_OVERHEAD = auto()
    WORKER_STARTUP = auto()


class About(NamedTuple):
    """A cause's title in both languages, and the guide to read where its rule names no other."""

    english: str
    portuguese: str
    guide: str


# A title must be true wherever a rule uses the cause: of a DataLoader, DALI, tf.data or a bucket.
CAUSES: dict[str, About] = {
    Cause.CHECKPOINT: About(
        "saving checkpoints", "gravação de checkpoints", "checkpoints-and-logging"
    ),
    Cause.COLLECTIVE: About(
        "communication between ranks", "comunicação coletiva entre os ranks", "communication"
    ),
    Cause.CONSUMER_LAG: About(
        "consumers that are behind the topic",
        "consumidores atrasados em relação ao tópico",
        "kafka",
    ),
    Cause.CONTENTION: About(
        "workers queueing for a shared lock or Manager",
        "workers em fila por um lock ou um Manager compartilhado",
        "num-workers",
    ),
    Cause.CORRUPT_FILE: About(
        "an empty or damaged file", "arquivo vazio ou danificado", "data-formats"
    ),
    Cause.CORRUPT_SHARD: About(
        "a missing, empty or damaged shard", "shard ausente, vazio ou danificado", "data-formats"
    ),
    Cause.COSTLY_COMPRESSION: About(
        "compression that is costly to read", "compressão que custa caro para ler", "data-formats"
    ),
    Cause.CPU_LIMIT: About("too little CPU", "falta de CPU", "cpu-limits"),
    Cause.DALI_PIPELINE: About(
        "waiting for the DALI pipeline", "espera pelo pipeline do DALI", "dali"
    ),
    Cause.DEADLOCK: About("a hang", "travamento", "deadlocks"),
    Cause.DEBUG_MODE: About(
        "a debugging aid left on", "recurso de depuração ligado", "debug-modes"
    ),
    Cause.DUPLICATED_SAMPLES: About(
        "samples repeated among workers or ranks",
        "amostras repetidas entre workers ou ranks",
        "iterable-sharding",
    ),
    Cause.FETCH_SETTINGS: About(
        "fetch settings that limit the consumer",
        "ajustes de fetch que limitam o consumidor",
        "kafka",
    ),
    Cause.FILE_DESCRIPTORS: About(
        "file descriptors running out",
        "descritores de arquivo esgotados, ou se esgotando",
        "shared-memory",
    ),
    Cause.GARBAGE_COLLECTION: About(
        "garbage collection, or freeing memory",
        "coleta de lixo ou liberação de memória",
        "garbage-collection",
    ),
    Cause.HOST_CODE: About(
        "loop code that is neither the model nor the loader",
        "código do loop que não é o modelo nem o loader",
        "batch-code",
    ),
    Cause.HOST_TO_DEVICE: About(
        "copying batches to the GPU", "cópia dos batches para a GPU", "pin-memory"
    ),
    Cause.INHERITED_HANDLE: About(
        "a file or client opened before the workers start",
        "arquivo ou cliente aberto antes de os workers iniciarem",
        "deadlocks",
    ),
    Cause.KAFKA_WAIT: About(
        "waiting for records from Kafka", "espera por mensagens do Kafka", "kafka"
    ),
    Cause.KERNEL_LAUNCH: About(
        "a GPU that idles between kernels", "GPU ociosa entre um kernel e outro", "gpu-utilization"
    ),
    Cause.LOGGING: About("writing logs", "gravação de logs", "checkpoints-and-logging"),
    Cause.LONG_LOG: About(
        "many commits since the table's last checkpoint",
        "muitos commits no log da tabela desde o último checkpoint",
        "delta-lake",
    ),
    Cause.MEMORY_GROWTH: About("memory that grows", "memória que cresce", "memory-growth"),
    Cause.MISPLACED_CACHE: About(
        "`cache()` in the wrong place", "`cache()` no lugar errado do pipeline", "tf-data"
    ),
    Cause.NO_PREFETCH: About(
        "batches that are not made ahead",
        "batches que não são preparados com antecedência",
        "tf-data",
    ),
    Cause.OVERSIZED_CHUNKS: About(
        "chunks or row groups too large to read one sample from",
        "chunks ou row groups grandes demais para ler uma amostra",
        "data-formats",
    ),
    Cause.OVERSIZED_IMAGES: About(
        "images far larger than training needs",
        "imagens muito maiores do que o treino precisa",
        "image-size",
    ),
    Cause.PARTITION_SKEW: About(
        "uneven load on the topic's partitions",
        "carga desigual entre as partições do tópico",
        "kafka",
    ),
    Cause.REBALANCE_RISK: About(
        "pauses that may drop the consumer from its group",
        "pausas que podem tirar o consumidor do grupo",
        "kafka",
    ),
    Cause.SHARED_MEMORY: About(
        "shared memory running out",
        "memória compartilhada esgotada, ou se esgotando",
        "shared-memory",
    ),
    Cause.SKEWED_PARTITIONS: About(
        "table partitions of very uneven sizes",
        "partições da tabela com tamanhos muito desiguais",
        "delta-lake",
    ),
    Cause.SLOW_BATCH_CODE: About(
        "making the batch inside the training loop",
        "preparo do batch dentro do loop de treino",
        "batch-code",
    ),
    Cause.SLOW_BROKERS: About(
        "slow delivery by the brokers or the network",
        "entrega lenta pelos brokers ou pela rede",
        "kafka",
    ),
    Cause.SLOW_COLLATE: About("slow collation", "collate lento", "collate"),
    Cause.SLOW_DESERIALIZATION: About(
        "slow deserialization of records", "desserialização lenta das mensagens", "kafka"
    ),
    Cause.SLOW_LOADER: About(
        "waiting for batches, for an unknown reason",
        "espera por batches, sem que se saiba o motivo",
        "gpu-starvation",
    ),
    Cause.SLOW_PRODUCERS: About(
        "producers that are slower than training", "produtores mais lentos que o treino", "kafka"
    ),
    Cause.SLOW_SAMPLER: About("a slow sampler", "sampler lento", "batch-code"),
    Cause.SLOW_TRANSFORM: About(
        "slow reading, decoding or transforming of samples",
        "leitura, decodificação ou transformação lenta das amostras",
        "slow-transforms",
    ),
    Cause.SMALL_FILES: About("many small files", "muitos arquivos pequenos", "small-files"),
    Cause.SPARSE_KEYFRAMES: About(
        "videos whose keyframes are far apart",
        "vídeos com keyframes muito espaçados",
        "video-decoding",
    ),
    Cause.STALL: About(
        "a long pause that ended by itself", "uma parada longa, que terminou sozinha", "deadlocks"
    ),
    Cause.STORAGE_BANDWIDTH: About(
        "too little storage bandwidth", "banda insuficiente no armazenamento", "storage-bandwidth"
    ),
    Cause.STORAGE_LATENCY: About(
        "waiting for storage or the network",
        "espera pelo armazenamento ou pela rede",
        "storage-latency",
    ),
    Cause.STRAGGLER: About(
        "a late rank that the others wait for",
        "um rank atrasado, pelo qual os outros esperam",
        "stragglers",
    ),
    Cause.SYNC_POINT: About(
        "reading values out of tensors, which waits for the GPU",
        "leitura de valores dos tensores, que obriga a esperar pelo cálculo",
        "sync-points",
    ),
    Cause.SYNCHRONOUS_COMMIT: About(
        "synchronous commits to Kafka", "commits síncronos no Kafka", "kafka"
    ),
    Cause.THREAD_OVERSUBSCRIPTION: About(
        "too many threads competing for the cores",
        "threads demais disputando os núcleos",
        "thread-pools",
    ),
    Cause.THROTTLING: About(
        "a GPU or a service that limits its own speed",
        "velocidade limitada pela própria GPU ou pelo serviço (throttling)",
        "gpu-throttling",
    ),
    Cause.TOO_FEW_PARTITIONS: About(
        "fewer partitions than consumers", "menos partições do que consumidores", "kafka"
    ),
    Cause.TOO_FEW_SHARDS: About(
        "fewer shards than readers", "menos shards do que leitores", "iterable-sharding"
    ),
    Cause.TOO_FEW_WORKERS: About(
        "too few workers or threads making batches",
        "poucos workers ou threads preparando os dados",
        "num-workers",
    ),
    Cause.TOO_LITTLE_PREFETCH: About(
        "a prefetch queue that is too short", "fila de prefetch curta demais", "prefetch"
    ),
    Cause.TOO_MANY_WORKERS: About(
        "too many workers for the cores",
        "workers demais para os núcleos disponíveis",
        "num-workers",
    ),
    Cause.UNDERSIZED_CHUNKS: About(
        "row groups that are too small", "row groups pequenos demais", "parquet-row-groups"
    ),
    Cause.UNEVEN_SHARDS: About(
        "shards of uneven sizes", "shards de tamanhos desiguais", "iterable-sharding"
    ),
    Cause.WORKER_KILLED: About("a worker's death", "morte de um worker", "worker-crashes"),
    Cause.WORKER_OVERHEAD: About(
        "the cost of passing batches to training",
        "custo de passar os batches ao treino",
        "worker-overhead",
    ),
    Cause.WORKER_STARTUP: About(
        "loading that restarts at each epoch",
        "reinício do carregamento a cada época",
        "persistent-workers",
    ),
}
# In a job whose input keeps up, the fixes for these leave the data pipeline as it is.
OUTSIDE_THE_PIPELINE = {
    Cause.CHECKPOINT,
    Cause.COLLECTIVE,
    Cause.CPU_LIMIT,
    Cause.DEBUG_MODE,
    Cause.GARBAGE_COLLECTION,
    Cause.HOST_CODE,
    Cause.KERNEL_LAUNCH,
    Cause.LOGGING,
    Cause.STALL,
    Cause.STRAGGLER,
    Cause.SYNC_POINT,
    Cause.THREAD_OVERSUBSCRIPTION,
    Cause.THROTTLING,
}


# These can cost a step time without its waiting for data.
_NOT_INPUT = (
    *(Cause.CHECKPOINT, Cause.COLLECTIVE, Cause.DEADLOCK, Cause.DEBUG_MODE, Cause.HOST_CODE),
    *(Cause.GARBAGE_COLLECTION, Cause.KERNEL_LAUNCH, Cause.LOGGING, Cause.STRAGGLER),
    *(Cause.DUPLICATED_SAMPLES, Cause.SYNC_POINT, Cause.THROTTLING),
)


def input_finding(report: Report) -> Finding | None:
    """Returns the first finding that was measured to make training wait for data."""
    return next((f for f in report.findings if f.cost_share and f.cause not in _NOT_INPUT), None)

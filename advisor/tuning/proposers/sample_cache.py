"""Caches the part of each sample that comes before its random part, for all workers and epochs."""

import os
import shutil
import tempfile
from collections.abc import Iterator

import libcst as cst

from stoker.advisor.tuning import names
from stoker.advisor.tuning.proposal import Proposal
from stoker.advisor.tuning.regions import Region, best_of, may_go_stale, regions
from stoker.advisor.tuning.study import Study
from stoker.advisor.units import size
from stoker.tools.evidence.stacks import inside_fetch
from stoker.tools.job.host import available_memory_bytes

_LEAST_SHARE = 0.25
# Of the free memory, so that the page cache holds it, and of the temporary folder's free space.
_SPACE_SHARE = 0.5
_FILE_BYTES = 4096
_CACHE = '''\
class {name}:
    """Keeps results in a temporary folder that all workers share, until the job ends."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()

    def get(self, index, make):
        path = Path(self.folder.name, str(index))
        if not path.exists():
            partial = path.with_suffix(f".{{os.getpid()}}")
            partial.write_bytes(pickle.dumps(make()))
            partial.rename(path)
        return pickle.loads(path.read_bytes())
'''


def propose(study: Study) -> Iterator[Proposal]:
    if not (study.samples and _has_epochs(study)):
        return
    free_disk_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    free_bytes = min(available_memory_bytes(os.getpid()), free_disk_bytes)
    most_bytes = _SPACE_SHARE * free_bytes / study.samples / len(study.job.ranks) - _FILE_BYTES
    small = [each for each in regions(study) if each.stored_bytes < most_bytes]
    found = [each for each in small if _suits(study, each)]
    # The key is only the index, so all that leads up to the region must stay the same too.
    found = [each for each in found if not may_go_stale(study, each, _before(each))]
    if not found:
        return
    # Each sample pays to read its entry back, so a small one is worth a little of the share.
    most_share = max(each.share for each in found)
    near = [each for each in found if each.share > 0.8 * most_share]
    least_bytes = min(each.stored_bytes for each in near) + _FILE_BYTES
    found = [each for each in near if each.stored_bytes < 4 * least_bytes]
    region = best_of(found, [each.share for each in found])
    _add_cache(region)
    total = size((region.stored_bytes + _FILE_BYTES) * study.samples * len(study.job.ranks))
    is_waiting = max(region.sites, key=lambda site: site.facts.share).facts.blocked_share > 0.5
    yield study.proposal(
        "a cache of the samples' fixed part",
        f"Cache the part of each sample that draws no random numbers, at "
        f"{study.where(region.source, region.nodes[0])}, for the epochs after the first.",
        evidence=f"{region.quoted} draws no random numbers, gives {size(region.size_bytes)} for "
        f"each sample, and takes {region.share:.0%} of the time.",
        risk=f"The cache takes about {total} in the temporary folder, where a killed job leaves "
        "it. It misses a file that is rewritten while the job runs.",
        guide="dataset-cache",
        promise=0.25 * region.share,
        follows_settings=is_waiting,
    )


def _add_cache(region: Region) -> None:
    """Gives the data set a cache, and takes the region's result from it."""
    source, function = region.source, region.function
    index = function.params.params[1].name.value
    for line in ("import os", "import pickle", "import tempfile", "from pathlib import Path"):
        source.add_import(line)
    cache, attribute = source.free_name("SampleCache"), source.free_name("_cache")
    source.define(_CACHE.format(name=cache), function, is_method=False)
    _run_at_construction(region, f"self.{attribute} = {cache}()")
    make = source.expression_code(region.nodes[0])
    if "" not in region.outputs:
        method = source.free_name("_prepare")
        code = source.indented(f"def {method}(self, {index}):", region.body())
        source.define(code, function, is_method=True)
        make = f"self.{method}({index})"
    elif isinstance(region.nodes[0], cst.Tuple) and not region.nodes[0].lpar:
        make = f"({make})"
    region.replace(f"self.{attribute}.get({index}, lambda: {make})")


def _run_at_construction(region: Region, statement: str) -> None:
    source = region.source
    if not (constructor := _constructor(region)):
        body = f"{statement}\nsuper().__init__(*args, **kwargs)"
        code = source.indented("def __init__(self, *args, **kwargs):", body)
        source.define(code, region.function, is_method=True)
        return
    statements = source.statements_of(constructor)
    first = next((each for each in statements if "super(" not in source.code(each)), statements[0])
    source.insert_before(first, statement)


def _suits(study: Study, region: Region) -> bool:
    source, function = region.source, region.function
    if function.name.value != "__getitem__" or region.share < _LEAST_SHARE:
        return False
    if region.is_whole or region.argument or region.opening:
        return False
    statements = source.statements_of(function)
    parameters = [each.name.value for each in function.params.params]
    owner, constructor = source.enclosing(function, cst.ClassDef), _constructor(region)
    if not owner or (owner.decorators and not constructor):  # a dataclass writes its own
        return False
    methods = filter(None, (function, constructor))
    has_blocks = all(isinstance(each.body, cst.IndentedBlock) for each in methods)
    # A tensor of an index may be turned into the index itself.
    others = [each for each in statements if "is_tensor(" not in source.code(each)]
    if len(parameters) != 2 or not has_blocks or parameters[1] in names.names_set(source, others):
        return False
    own = source.statement_of(region.nodes[0], function)
    before = list(map(study.site, _before(region)))
    if not isinstance(own, cst.SimpleStatementLine):
        before.append(study.site(own))
    is_start = region.nodes[0] is statements[0] and region.inputs.keys() <= {*parameters}
    # An expression must run once for each sample, on inputs that follow from the index alone.
    repeaters = (cst.BaseComp, cst.For, cst.While, cst.Lambda)
    is_repeated = any(source.enclosing(region.nodes[0], kind) for kind in repeaters)
    uses_super = "super()" in source.code(region.nodes[0])
    is_once = "" in region.outputs and not (is_repeated or uses_super)
    is_fixed = all(site and not site.facts.draws for site in before)
    is_data = not any(
        each.can_close and not each.kind.startswith("PIL") for each in region.outputs.values()
    )
    return (is_start or is_once) and is_fixed and region.is_repeatable and is_data


def _before(region: Region) -> list[cst.CSTNode]:
    """Returns the function's statements before the one that holds the region."""
    statements = region.source.statements_of(region.function)
    own = region.source.statement_of(region.nodes[0], region.function)
    return statements[: statements.index(own)]


def _constructor(region: Region) -> cst.FunctionDef | None:
    owner = region.source.enclosing(region.function, cst.ClassDef)
    members = region.source.statements_of(owner) if owner else []
    methods = (each for each in members if isinstance(each, cst.FunctionDef))
    return next((each for each in methods if each.name.value == "__init__"), None)


def _has_epochs(study: Study) -> bool:
    """Returns False where one loop runs the whole training, so that no sample comes twice."""
    depths = []
    for stack in study.stacks:
        if not (inside_fetch(stack) or "dataloader.py" in stack[-1].file):
            continue
        frames = [each for each in stack[: len(stack) - len(inside_fetch(stack))] if each.is_users]
        sources = [(study.sources.get(frame.file), frame.line) for frame in frames]
        depths.append(sum(source.loops_around(line) for source, line in sources if source))
    return len(study.log.first_rank.epochs) > 1 or max(depths, default=0) != 1

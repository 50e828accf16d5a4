"""`zoo demo`."""

import os
import sys
from argparse import Namespace
from importlib.util import find_spec

from ..errors import OptionError
from ..tasks.langid import LangID
from ..tasks.slu import SLU
from .results import load
from .routes import load_cascade


def demo(args: Namespace) -> bool:
    if missing := [name for name in ("gradio", "matplotlib") if find_spec(name) is None]:
        raise OptionError(f"the demo needs {missing[0]}: install speech-zoo with its extra [demo]")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # also for the parts of Gradio that do not ask the page
    from ..demo.page import Demo

    models = Demo(load(LangID, args.langid, args), load_cascade(args), load(SLU, args.model, args))
    try:
        page, address = models.serve(args.host, args.port)
    except OSError as error:
        raise OptionError(f"cannot listen on {args.host}; choose another --port or --host") from error
    print(f"zoo: the demo is at {address}; Ctrl-C ends it", file=sys.stderr)
    try:
        page.server.thread.join()
    finally:
        page.close(verbose=False)
    return False

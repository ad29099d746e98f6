"""Deciding what is dropped, and giving it back in backward.

docs/internals/checkpoint-scope.md has the whole picture, and a glossary of the terms that this folder uses.

While a scope is open, a dispatch mode (`recorder`) writes a *recipe* for each new storage: the recorded ops that
recompute it. It tracks the storage as a `Buffer`. When autograd saves a tensor, our pack hook (`saved_hooks`) looks its
storage up. If the recipe still describes it, autograd gets a `Slot` in place of the tensor, and the memory is freed
when the program lets go of it. In backward the unpack hook asks the slot, which replays the recipe.

The rule: when in doubt, store the tensor. A lost saving is acceptable and is reported. A wrong gradient never is.

Each module imports only those below it, and owns the state named beside it:

    session       the recorder of each thread
    saved_hooks
    recorder      the open scopes, and `Region.latest_result`
    sources
    masks
    casts         notes on autograd's nodes
    ledger        the report's totals
    slots         the copies of recipes for a pass with retain_graph=True
    audit         the comparisons that a device has yet to report
    watches
    tracker       each thread's regions and observers
    region        a scope's inputs, and how long they are held
    pins
    buffers       which storages have a recipe
    gaps          which parts of uninitialised memory have been filled
    observer
    hook_stack    our place on torch's stack of saved-tensor hooks
"""

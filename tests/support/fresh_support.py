"""What the scripts that test fresh interpreters begin with."""

FRESH = """
    import isolate

    fresh = isolate.sandboxed(start="fresh")

    def refusal(data):
        try:
            return data[0]
        except isolate.SandboxError as error:
            return str(error)
"""

"""SGLang's top-k interface, and the plug-in that puts our selection inside SGLang."""

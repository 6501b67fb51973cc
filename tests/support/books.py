"""Small EPUB and DOCX files, as their standards lay them out."""

import zipfile

_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def _archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_epub(path, pages, contents=(), **others):
    """`pages` are the bodies of 0.xhtml and so on, and `contents` pairs of a title and a link."""
    links = "".join(f'<li><a href="{link}">{title}</a></li>' for title, link in contents)
    bodies = {f"{index}.xhtml": body for index, body in enumerate(pages)}
    bodies = ({"nav.xhtml": f'<nav epub:type="toc"><ol>{links}</ol></nav>'} if contents else {}) | bodies
    items = "".join(f'<item id="{name}" href="{name}" media-type="application/xhtml+xml"/>' for name in bodies)
    spine = "".join(f'<itemref idref="{name}"/>' for name in bodies)
    package = (
        '<package xmlns="http://www.idpf.org/2007/opf" xmlns:dc="http://purl.org/dc/elements/1.1/" version="3.0">'
        "<metadata><dc:title>The Late Bus</dc:title><dc:creator>Zoë Marsh</dc:creator></metadata>"
        f"<manifest>{items}</manifest><spine>{spine}</spine></package>"
    )
    head = '<html xmlns="http://www.w3.org/1999/xhtml" xmlns:epub="http://www.idpf.org/2007/ops"><head><title/></head>'
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="b/p.opf"/></rootfiles></container>',
        "b/p.opf": package,
    }
    return _archive(path, members | {f"b/{n}": f"{head}<body>{b}</body></html>" for n, b in bodies.items()} | others)


def write_docx(path, paragraphs):
    """Pairs of a style's name and a text, in which ^ is the mark of a footnote."""
    mark = '</w:t></w:r><w:r><w:footnoteReference w:id="1"/></w:r><w:r><w:t xml:space="preserve">'
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text.replace("^", mark)}</w:t></w:r></w:p>'
        for style, text in paragraphs
    )
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="{name}"><w:name w:val="{name}"/></w:style>'
        for name in dict(paragraphs)
    )
    note = '<w:footnote w:id="1"><w:p><w:r><w:t>A note.</w:t></w:r></w:p></w:footnote>'
    parts = {"document": f"<w:body>{body}</w:body>", "styles": styles, "footnotes": note}
    facts = '<p xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:title>Notes</dc:title><dc:creator>Ann</dc:creator></p>'
    members = {f"word/{name}.xml": f'<w:{name} xmlns:w="{_WORD}">{xml}</w:{name}>' for name, xml in parts.items()}
    return _archive(path, members | {"docProps/core.xml": facts})

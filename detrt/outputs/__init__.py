"""Where results go: recordings, images, JSON, the terminal, windows and the web page.

`plan` turns -o into outputs, and `delivery` hands each result to them.
"""
